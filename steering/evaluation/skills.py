"""The bundled exercises of the skills other than facts: word problems, JSON and exact instructions."""

import tomllib
from pathlib import Path

from steering.evaluation.facts import INSTRUCTIONS, JSON, WORD_PROBLEMS, Fact, FactSet

BUNDLED = Path(__file__).with_name("skills.toml")
SKILL_OF_TABLE = {"word_problems": WORD_PROBLEMS, "json": JSON, "instructions": INSTRUCTIONS}


def exercise_set() -> FactSet:
    stored = tomllib.loads(BUNDLED.read_text("utf-8"))
    return FactSet(sweep=_exercises(stored["sweep"]), test=_exercises(stored["test"]))


def _exercises(tables: dict[str, dict[str, str]]) -> list[Fact]:
    exercises: list[Fact] = []
    for name, skill in SKILL_OF_TABLE.items():
        exercises += [Fact(question, (answer,), skill) for question, answer in tables[name].items()]
    return exercises
