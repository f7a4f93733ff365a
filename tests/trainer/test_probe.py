import pytest

from steering import InputError
from tests.tiny import SENTENCES
from tests.trainer.test_refining import policy_for
from trainer.refining import probe
from trainer.refining.policy import Policy
from trainer.refining.probe import by_class, token_probe, verdict_probe

both = pytest.mark.parametrize("make", [token_probe, verdict_probe])


@both
def test_each_column_is_the_chance_of_its_label(lm, make):
    judge = make(policy_for(lm), by_class(SENTENCES))
    texts, labels = zip(*SENTENCES, strict=True)
    found = [judge.labels[column] for column in judge.score(texts).argmax(axis=1)]
    assert sum(map(str.__eq__, found, labels)) > 0.8 * len(labels)


@both
def test_an_empty_text_and_one_past_the_context_are_judged_by_what_fits(lm, make):
    empty, stop, long, longer = make(policy_for(lm), by_class(SENTENCES)).score(
        ["", ".", "so bad " * 300, "so bad " * 400]
    )
    assert empty == pytest.approx(stop, abs=1e-4) and long == pytest.approx(longer, abs=1e-4)


def test_the_verdicts_question_names_every_class_and_is_not_asked_before_it_is_needed(lm):
    asked = []
    policy = Policy(lm, (1, 2), lambda prompt: asked.append(prompt) or lm.encode([prompt])[0])
    judge = verdict_probe(policy, {"sad": ["a"], "calm": ["b"], "{x}": ["c"] * probe.VERDICT_EXAMPLES + ["unused"]})
    assert not asked
    judge.score(["{last}"])
    texts = ["a", "b", *["c"] * probe.VERDICT_EXAMPLES, "{last}"]
    assert asked == [f'"{text}"\nIs this text calm, sad or {{x}}?' for text in texts]


def test_one_class_is_refused():
    with pytest.raises(InputError, match="two classes"):
        by_class([("fine", "positive"), ("great", "positive")])
