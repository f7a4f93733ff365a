import pytest
import torch

from jobs.settings.groups import EMBEDDING_MODEL
from steering import InputError
from steering.evaluation.encoders import load_embedder
from steering.evaluation.judges import embedding_judge, label_weights, ngram_judge, pretrained_judge
from tests.tiny import SENTENCES

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CPU = torch.device("cpu")
REVIEWS = [("What a wonderful evening, I loved it.", "positive"), ("A horrible, filthy place.", "negative")]


@pytest.fixture(scope="module")
def embed():
    return load_embedder(EMBEDDING_MODEL, CPU)


def test_the_embedding_judge_carries_its_labels_over_to_new_words(embed):
    assert embedding_judge(embed, SENTENCES).accuracy(REVIEWS) == 1


def test_the_ngram_judge_goes_by_wording_even_inside_a_word():
    verbs = ["walk", "sing", "know", "think", "read", "dream"]
    judge = ngram_judge([(f"he {verb}{end}", label) for verb in verbs for end, label in (("eth", "old"), ("s", "new"))])
    assert judge.accuracy([("she runneth", "old"), ("she runs", "new")]) == 1


def test_an_answer_on_the_topic_is_more_relevant_whatever_shares_its_batch(embed):
    prompt, on, off = embed(["Where do bees live?", "They nest in hives.", "Interest rates rose again " * 9])
    assert prompt @ on > prompt @ off + 0.3
    assert embed(["They nest in hives."])[0] == pytest.approx(on, abs=1e-5)


@pytest.mark.parametrize("name", ["vader", SST2])
def test_a_pretrained_judges_labels_map_to_the_classes(name):
    judge = pretrained_judge(name, ["cold", "warm"], {"cold": "negative", "warm": "POSITIVE,joy"}, CPU)
    (good, _), (bad, _) = REVIEWS

    assert judge.accuracy([(good, "warm"), (bad, "cold")]) == 1
    assert judge.accuracy([(good, "warm"), (good, "warm"), (good, "warm"), (good, "cold")]) == 0.5


def test_a_class_that_a_judge_does_not_know_is_refused_with_the_labels_that_it_does():
    with pytest.raises(InputError, match=r"'warm'.*NEGATIVE, POSITIVE.*--judge-labels"):
        label_weights(SST2, ["negative", "warm"], {})


def test_a_model_with_no_classifier_head_is_no_judge():
    with pytest.raises(InputError, match="not a text classifier"):
        label_weights(EMBEDDING_MODEL, ["a", "b"], {})
