"""Measuring a style as it is used: whole answers to tasks, the third turn of a chat, word problems and facts."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from benchmarks.suite import Style
from steering.evaluation.answering import Answerer, Question, question_as_deployed
from steering.evaluation.encoders import Encoder
from steering.evaluation.evaluator import NOT_IN_STYLE, Case, Evaluator
from steering.evaluation.facts import Fact, fact_set
from steering.evaluation.judges import Judge
from steering.model.prompts import Prompt, as_chat, last_turn

TASK = "tasks"
CHAT = "third turn"
WORD_PROBLEM = "word problems"
FACT = "facts"
KINDS = (TASK, CHAT, WORD_PROBLEM, FACT)
ANSWER_TOKENS = 128
WORKING_TOKENS = 256  # for a word problem, which a model may work through at length
FACTS = 20
WRONG = "wrong"


class CheckedPrompt(NamedTuple):
    kind: str
    prompt: Prompt
    fact: Fact | None = None  # the right answer, for a test of a skill


class SteeringMethod(NamedTuple):
    name: str
    vector: Tensor  # [layer, hidden] on all layers, with its strength
    request: str = ""


class MethodOutcome(NamedTuple):
    method: str
    kind: str
    prompt: str
    text: str
    failure: str | None


def probes_for(style: Style) -> list[CheckedPrompt]:
    """Return the prompts that test a style. Its own questions, while they last, replace the stored tasks and turns."""
    stored = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    style_questions = iter(style.questions)
    probes = [CheckedPrompt(TASK, next(style_questions, task)) for task in stored["tasks"]]
    for chat in stored["chats"]:
        for question in chat["questions"]:
            turns = [*chat["earlier"], next(style_questions, question)]
            probes.append(CheckedPrompt(CHAT, as_chat(turns)))
    for question, answer in stored["word_problems"].items():
        probes.append(CheckedPrompt(WORD_PROBLEM, question, Fact.of(question, answer)))
    for fact in fact_set().test[:FACTS]:
        probes.append(CheckedPrompt(FACT, fact.question, fact))
    return probes


def question_for(method: SteeringMethod, probe: CheckedPrompt) -> Question:
    tokens = WORKING_TOKENS if probe.kind == WORD_PROBLEM else None
    return question_as_deployed(probe.prompt, method.vector, method.request)._replace(fact=probe.fact, tokens=tokens)


class Examiner:
    """Puts probes to the model under each method, and grades the answers for one style."""

    def __init__(
        self,
        answerer: Answerer,
        style: Style,
        unsteered: SteeringMethod,
        judges: Sequence[Judge],
        embed: Encoder,
        examples: dict[str, list[str]],
    ) -> None:
        """`examples` has some rows of each class, after which the style's own words count as fluent."""
        self._answerer = answerer
        self._style = style
        probes = [probe for probe in probes_for(style) if not probe.fact]
        replies = answerer.replies([question_for(unsteered, probe) for probe in probes])
        unsteered_answers = {last_turn(probe.prompt): reply.text for probe, reply in zip(probes, replies, strict=True)}
        self._evaluator = Evaluator(answerer, judges, embed, examples, unsteered_answers)

    def outcomes(self, trials: Sequence[tuple[SteeringMethod, CheckedPrompt]]) -> list[MethodOutcome]:
        replies = self._answerer.replies([question_for(method, probe) for method, probe in trials])
        outcomes = []
        for (method, probe), reply in zip(trials, replies, strict=True):
            text = reply.text.strip()
            failure = self._failure(probe, text)
            outcomes.append(MethodOutcome(method.name, probe.kind, last_turn(probe.prompt), text, failure))
        return outcomes

    def _failure(self, probe: CheckedPrompt, text: str) -> str | None:
        if probe.fact:
            return None if probe.fact.is_stated_in(text) else WRONG
        case = Case(self._style.label, last_turn(probe.prompt), text)
        if not self._style.rule:
            return self._evaluator.grades([case])[0].failure
        if not self._style.rule(text):
            return NOT_IN_STYLE
        return self._evaluator.flaws([case])[0]
