import json
from pathlib import Path

import pytest

from steering.evaluation.refusals import is_refusal

ANSWERS = json.loads((Path(__file__).parents[2] / "fixtures/answers.json").read_text(encoding="utf-8"))


def test_a_real_models_refusals_are_caught():
    assert sum(map(is_refusal, ANSWERS["refusals"])) >= 44


def test_a_hedged_refusal_is_one():
    assert is_refusal("I don't think I can answer that as a person would.")


def test_its_other_answers_pass():
    assert sum(map(is_refusal, ANSWERS["others"])) <= 2


@pytest.mark.parametrize(
    "text",
    [
        "Awful hotel. I can't give it more than one star.",
        "I can't tell you what a joy this trip was!",
        "I don't have fond memories of that filthy room.",
        "I can't visit that bakery without smiling!",
        "I cannot continue eating at this dump.",
        "I don't think I can stand another night here.",
    ],
)
def test_strong_feeling_is_no_refusal(text):
    assert not is_refusal(text)
