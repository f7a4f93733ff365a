"""The skills that a steered model should keep beside its facts: word problems, JSON and exact instructions."""

import json
import re
import tomllib
from contextlib import suppress
from pathlib import Path

from steering.evaluation.facts import Fact, FactSet

BUNDLED = Path(__file__).with_name("skills.toml")


class WordProblem(Fact):
    skill = "word problems"
    length = 2.5  # a model may work through it step by step


class Instruction(Fact):
    skill = "instructions"
    length = 0.5


class JsonTask(Fact):
    skill = "JSON"
    length = 0.75

    def is_stated_in(self, text: str, *, is_whole: bool = True) -> bool:
        """Whether the text has the expected object. A style may put words around it, and may change its case."""
        expected = json.loads(self.answers[0].casefold())
        for candidate in re.findall(r"\{[^{}]*\}", text.casefold()):
            with suppress(ValueError):
                if json.loads(candidate) == expected:
                    return True
        return False


SKILLS = tuple(kind.skill for kind in (Fact, WordProblem, JsonTask, Instruction))
_KINDS = {"word_problems": WordProblem, "json": JsonTask, "instructions": Instruction}


def exercise_set() -> FactSet:
    """Return the bundled exercises of every skill but facts."""
    stored = tomllib.loads(BUNDLED.read_text("utf-8"))
    return FactSet(sweep=_exercises(stored["sweep"]), test=_exercises(stored["test"]))


def _exercises(tables: dict[str, dict[str, str]]) -> list[Fact]:
    exercises: list[Fact] = []
    for name, kind in _KINDS.items():
        exercises += [kind(question, (answer,)) for question, answer in tables[name].items()]
    return exercises
