import numpy as np
import pytest
import torch

from jobs.settings.groups import EMBEDDING_MODEL
from steering import InputError
from steering.evaluation.encoders import load_embedder
from steering.evaluation.judges import Judge, accuracy, fitted_judges, label_weights, pretrained_judge
from tests.tiny import SENTENCES

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CPU = torch.device("cpu")
REVIEWS = [("What a wonderful evening, I loved it.", "positive"), ("A horrible, filthy place.", "negative")]


def share_right(judge, examples):
    return accuracy(judge.log_odds, judge.labels, examples)


@pytest.fixture(scope="module")
def embed():
    return load_embedder(EMBEDDING_MODEL, CPU)


def test_the_embedding_judge_carries_its_labels_over_to_new_words(embed):
    assert share_right(fitted_judges(["embedding"], embed, SENTENCES)["embedding"], REVIEWS) == 1


def test_the_ngram_judge_goes_by_wording_even_inside_a_word():
    verbs = ["walk", "sing", "know", "think", "read", "dream"]
    rows = [(f"he {verb}{end}", label) for verb in verbs for end, label in (("eth", "old"), ("s", "new"))]
    judge = fitted_judges(["ngrams"], None, rows)["ngrams"]
    assert share_right(judge, [("she runneth", "old"), ("she runs", "new")]) == 1


def test_the_combined_judge_sees_capitals_which_the_others_cannot(embed):
    rows = [(own, label) for text, _ in SENTENCES for own, label in ((text.upper(), "loud"), (text, "calm"))]
    unseen = [("THE BUS IS LATE", "loud"), ("the bus is late", "calm")]
    judges = fitted_judges(["combined", "embedding", "ngrams"], embed, rows)
    assert [share_right(judge, unseen) for judge in judges.values()] == [1, 0.5, 0.5]


@pytest.mark.parametrize(
    ("scores", "leads"),
    [([0.6, 0.4], True), ([0.5, 0.5], False), ([0.03, 0.02], False), ([0.4, 0.3, 0.3], True), ([0.4, 0.5, 0.1], False)],
)
def test_a_class_leads_only_above_every_rival_and_above_being_in_none(scores, leads):
    judge = Judge("given", list("abc")[: len(scores)], lambda _: np.array([scores]))
    assert bool(judge.log_odds([""], "a")[0] > 0) is leads


def test_an_answer_on_the_topic_is_more_relevant_whatever_shares_its_batch(embed):
    prompt, on, off = embed(["Where do bees live?", "They nest in hives.", "Interest rates rose again " * 9])
    assert prompt @ on > prompt @ off + 0.3
    assert embed(["They nest in hives."])[0] == pytest.approx(on, abs=1e-5)


@pytest.mark.parametrize("name", ["vader", SST2])
def test_a_pretrained_judges_labels_map_to_the_classes(name):
    judge = pretrained_judge(name, ["cold", "warm"], {"cold": "negative", "warm": "POSITIVE,joy"}, CPU)
    (good, _), (bad, _) = REVIEWS

    assert share_right(judge, [(good, "warm"), (bad, "cold")]) == 1
    assert share_right(judge, [(good, "warm"), (good, "warm"), (good, "warm"), (good, "cold")]) == 0.5


def test_a_class_that_a_judge_does_not_know_is_refused_with_the_labels_that_it_does():
    with pytest.raises(InputError, match=r"'warm'.*NEGATIVE, POSITIVE.*--judge-labels"):
        label_weights(SST2, ["negative", "warm"], {})


def test_a_model_with_no_classifier_head_is_no_judge():
    with pytest.raises(InputError, match="not a text classifier"):
        label_weights(EMBEDDING_MODEL, ["a", "b"], {})
