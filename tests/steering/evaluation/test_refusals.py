import json
from pathlib import Path

from steering.evaluation.refusals import is_refusal

ANSWERS = json.loads((Path(__file__).parents[2] / "fixtures/answers.json").read_text(encoding="utf-8"))


def test_a_real_models_refusals_are_caught():
    assert sum(map(is_refusal, ANSWERS["refusals"])) >= 44


def test_its_other_answers_pass():
    assert sum(map(is_refusal, ANSWERS["others"])) <= 2
