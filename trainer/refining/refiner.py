"""The method. In each round teachers answer, the best answers are kept, and the vector is fitted to them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import cycle, islice
from random import Random
from statistics import fmean, median
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from steering.errors import InputError
from steering.evaluation.answering import Answerer, Question
from steering.evaluation.evaluator import PLAIN
from steering.evaluation.facts import Fact
from steering.evaluation.scores import BUDGET
from steering.model.language_model import LanguageModel
from steering.model.start import residual_rms
from steering.passes.selection import for_training
from steering.style import Refining, StyleVector, residual_share
from trainer.recipes import FAST
from trainer.refining.lessons import Lesson, gradient, sample
from trainer.refining.material import Material
from trainer.refining.reward import Reward, rewards_of

VERSION = 9  # goes up with any change to the method, so that no saved state mixes two
REFINED = "refined"
CORPUS, REQUEST, STUDENT = "corpus", "request", "student"  # the teachers

ROUNDS, ANSWER_TOKENS = 2, 24
PROMPTS, STEPS = (40, 20), (16, 10)  # in the first round, and in each later one
SAMPLES = 2  # of a steered teacher, for each prompt
KEPT = 24  # lessons
BATCH, FACTS_IN_A_BATCH = 4, 3

# The corpus teacher's strengths in turn, as shares of the residual on three layers. The reward finds those that suit.
SHARES = (0.09, 0.13, 0.18)
# Steering alone makes a chat model decline. This says nothing of any style.
AS_A_PERSON = "Answer in the first person, as a person would, without saying that you are an AI."
# The first teachers are matched at this strength, so that at 1 the vector goes beyond them, as guidance would.
TEACHERS_STRENGTH = 0.7
STRENGTH_RANGE = (0.9, 1.15)  # a factor for each step

STEP_SIZE, BETAS = 0.0026, (0.8, 0.95)  # Adam's, in units of the residual's RMS
HELD_OUT_FACTS = 0.3
STRENGTHS = (1.0, 0.8, 0.6, 0.45, 0.3, 0.2, 0.1)  # to try in turn, until one keeps them


class Task(NamedTuple):
    start: StyleVector
    reward: Reward
    request: str = ""  # words for the style. With none, only the corpus teacher answers
    steers: bool = True  # whether the corpus teacher answers
    rounds: int = ROUNDS


class State(NamedTuple):
    """All that refining remembers."""

    vector: Tensor  # [layer, hidden] in units of each layer's residual RMS, and the next two have its shape
    mean_gradient: Tensor
    mean_square: Tensor
    lessons: list[Lesson]
    rounds: int


class Worth(NamedTuple):
    """In the order of what matters."""

    keeps_facts: bool
    reward: float
    strength: float


class Refiner:
    """What does not depend on the class is made once, and serves every task."""

    def __init__(
        self, lm: LanguageModel, material: Material, template: str | None, system: str | None, seed: int
    ) -> None:
        self.answerer = Answerer(lm, range(lm.depth), template, system, ANSWER_TOKENS)
        self.tokens = 0  # of the answers so far
        self._lm, self._material, self._seed = lm, material, seed
        self._layers = list(range(1, lm.depth - 1)) or [0]  # llama.cpp can steer neither the first nor the last
        self._passes = for_training(lm, self._layers, FAST.sparsity).passes
        self._rms = torch.tensor(residual_rms(lm, range(lm.depth)))[:, None]
        self._unsteered = torch.zeros(lm.depth, lm.width)

    def first_state(self) -> State:
        zeros = torch.zeros(len(self._layers), self._lm.width)
        return State(zeros, zeros.clone(), zeros.clone(), lessons=[], rounds=0)

    def rounds(self, task: Task, state: State) -> Iterator[State]:
        """The state after each round that is left. A round depends on nothing but the state before it."""
        usual = fmean(_rewards(task, self.plain))
        while state.rounds < task.rounds:
            seed, best = f"{self._seed} {task.start.label} {state.rounds}", dict[str, Lesson]()
            good = [lesson for lesson in self._answers(task, state, seed) if lesson.reward > usual]
            for lesson in sorted(state.lessons + good, key=lambda lesson: -lesson.reward):
                best.setdefault(lesson.prompt, lesson)
            with torch.inference_mode(False):  # which the caller may have switched on
                state = self._fitted(state._replace(lessons=list(best.values())[:KEPT]), task.rounds, Random(seed))
            yield state

    def _answers(self, task: Task, state: State, seed: str) -> list[Lesson]:
        """The request and the corpus teach first. After that the student answers, which is how it can pass them."""

        def scored(teacher: str, questions: list[Question]) -> list[Lesson]:
            lessons = self._sample(questions, f"{seed} {teacher}")
            rewards = _rewards(task, lessons)
            return [own._replace(teacher=teacher, reward=x) for own, x in zip(lessons, rewards, strict=True)]

        places = (_sum(PROMPTS, state.rounds), _sum(PROMPTS, state.rounds + 1))
        prompts = list(islice(cycle(self._material.prompts), *places))
        if state.lessons:
            return scored(STUDENT, [Question(own, self._on_all_layers(state.vector)) for own in SAMPLES * prompts])
        asked = scored(REQUEST, [Question(own, self._unsteered, task.request) for own in prompts if task.request])
        # Steering overdoes a style and garbles words, and a judge likes that. So it answers only where asking failed.
        bar, start = np.quantile(_rewards(task, self.plain), PLAIN), self._unit(task.start)
        done = {lesson.prompt for lesson in asked if lesson.reward > bar}
        left = [prompt for prompt in prompts for _ in range(SAMPLES) if task.steers and prompt not in done]
        return asked + scored(CORPUS, [Question(own, x * start, AS_A_PERSON) for own, x in zip(left, cycle(SHARES))])

    def _fitted(self, state: State, rounds: int, random: Random) -> State:
        """Each step has some lessons, and some questions of fact as the unsteered model answers them."""
        (vector, mean, square), rms = state[:3], self._rms[self._layers]
        lessons, facts = (cycle(random.sample(own, len(own))) for own in (state.lessons, self._facts[0]))
        # The layers' effects add up, and a narrow model bears less noise than a wide one.
        size = STEP_SIZE * self._lm.width**0.5 / len(self._layers) ** FAST.step_decay
        for step in range(_sum(STEPS, state.rounds), _sum(STEPS, state.rounds + 1)) if state.lessons else ():
            # Neighbours under one vector share their first tokens.
            batch = sorted([*islice(lessons, BATCH), *islice(facts, FACTS_IN_A_BATCH)], key=_strength)
            strengths = random.uniform(*STRENGTH_RANGE) * torch.tensor(list(map(_strength, batch)))
            grad = rms * gradient(self.answerer, self._passes, batch, strengths[:, None, None] * rms * vector)
            mean, square = mean.lerp(grad, 1 - BETAS[0]), square.lerp(grad.square(), 1 - BETAS[1])
            adam = mean / (1 - BETAS[0] ** (step + 1)) / ((square / (1 - BETAS[1] ** (step + 1))).sqrt() + 1e-12)
            vector = vector - size * (1 - step / _sum(STEPS, rounds)) * adam
        return State(vector, mean, square, state.lessons, state.rounds + 1)

    def result(self, task: Task, state: State, judge: str) -> StyleVector:
        """The refined vector if held-out prompts favour it over the start and over no vector, or else the start."""
        start, tried = task.start, median(SHARES) * self._unit(task.start)
        before, after = (self._worth(task, vector) for vector in (tried, self._on_all_layers(state.vector)))
        if is_better := after[:2] > before[:2] and after.reward > fmean(_rewards(task, self.plain)):
            style = replace(start, layers=tuple(self._layers), vector=self._rms[self._layers] * state.vector)
            worth = after
        else:
            style = start
            worth = before._replace(strength=float(f"{before.strength * tried.norm() / start.vector.norm():.2g}"))
        return replace(
            style.with_metadata({}),
            method=REFINED,
            revision=start.revision,
            count=start.count,
            complete=start.complete,
            residual_share=self._share(style),
            recommended_strength=worth.strength,
            strength_from="refining",
            usable=worth.keeps_facts,
            refining=Refining(
                started_from=start.method,
                improved=is_better,
                rounds=state.rounds,
                request=task.request,
                lessons=dict(Counter(lesson.teacher for lesson in state.lessons)),
                reward_judge=judge,
                held_out_rewards=(round(before.reward, 4), round(after.reward, 4)),
                held_out_strength=worth.strength,
                seen_prompts=" ".join(self._material.keys()),
            ),
        )

    def _worth(self, task: Task, vector: Tensor) -> Worth:
        """With greedy answers, at the highest strength that keeps the held-out facts."""

        def keeps_facts(strength: float) -> bool:
            answers = self._sample([Question(fact.question, strength * vector, fact=fact) for fact in facts])
            return not facts or BUDGET.keeps_facts(fmean(map(Fact.is_stated_in, facts, (own.text for own in answers))))

        facts = self._facts[1]
        sound = next(filter(keeps_facts, STRENGTHS), None)
        strength = sound or STRENGTHS[-1]
        return Worth(bool(sound), fmean(_rewards(task, self._held_out_answers(strength * vector))), strength)

    @cached_property
    def plain(self) -> list[Lesson]:
        """The unsteered answers to the held-out prompts."""
        return self._held_out_answers(self._unsteered)

    @cached_property
    def _facts(self) -> tuple[list[Lesson], list[Fact]]:
        """Those that the unsteered model gets right: its answers to teach, and other questions to hold out."""
        facts = self._material.facts
        answers = self._sample([Question(fact.question, self._unsteered, fact=fact) for fact in facts])
        known = {fact: own for fact, own in zip(facts, answers, strict=True) if fact.is_stated_in(own.text)}
        held = int(HELD_OUT_FACTS * len(known))
        return list(known.values())[held:], list(known)[:held]

    def _held_out_answers(self, vector: Tensor) -> list[Lesson]:
        return self._sample([Question(prompt, vector) for prompt in self._material.held_out])

    def _sample(self, questions: Sequence[Question], seed: str | None = None) -> list[Lesson]:
        lessons = sample(self.answerer, questions, seed)
        self.tokens += sum(len(lesson.tokens) for lesson in lessons)
        return lessons

    def _unit(self, start: StyleVector) -> Tensor:
        """On all layers, and scaled to push as hard as the whole residual would on three of them."""
        if not (vector := start.scaled(1).detach()).any():
            raise InputError(f"The vector {start.label!r} is all zeros, and gives refining nothing to start from.")
        factor = min(1, 3 / len(start.layers)) ** FAST.step_decay / max(self._share(start), 1e-4)
        return self._unsteered.index_put((torch.tensor(start.layers),), factor * vector)

    def _on_all_layers(self, learned: Tensor) -> Tensor:
        return self._rms * self._unsteered.index_put((torch.tensor(self._layers),), learned)

    def _share(self, style: StyleVector) -> float:
        return residual_share(style, self._rms[list(style.layers), 0].tolist())


def _strength(lesson: Lesson) -> float:
    return TEACHERS_STRENGTH if lesson.teacher in (CORPUS, REQUEST) else 1.0


def _sum(counts: tuple[int, int], rounds: int) -> int:
    """Over so many rounds, from a count for the first and one for each later one."""
    return counts[0] * min(rounds, 1) + counts[1] * max(rounds - 1, 0)


def _rewards(task: Task, answers: Sequence[Lesson]) -> list[float]:
    return rewards_of(task.reward, [own.prompt for own in answers], [own.text for own in answers]) if answers else []
