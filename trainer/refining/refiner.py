"""The method. Teachers write answers in the style, a vector is fitted to them, and held-out answers test it.

In each later round the student, which is the model under that vector, writes the answers, and a teacher corrects them.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import cycle, islice
from random import Random
from statistics import fmean
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from steering.errors import InputError
from steering.evaluation.answering import Answerer
from steering.evaluation.prompt_sets import prompt_key
from steering.model.continuation import end_tokens
from steering.model.language_model import LanguageModel
from steering.model.prompts import last_turn
from steering.model.start import residual_rms
from steering.scoring import plain_baseline
from steering.style import Refining, StyleVector, residual_share
from trainer.recipes import FAST, REFINING_ROUNDS, refining_work
from trainer.refining.choosing import Chooser
from trainer.refining.examples import Example, ExampleWriter, Exercise, Sample
from trainer.refining.fitting import Fitter
from trainer.refining.held_out import HELD_OUT_TOKENS, HeldOutTest, Trial
from trainer.refining.material import Exchange, Material
from trainer.refining.reward import Reward, rewards_of
from trainer.refining.teachers import AS_A_PERSON, CORPUS, DEMONSTRATIONS, REPLIES, REQUEST, STUDENT, Teacher

T = TypeVar("T")

VERSION = 10  # goes up with any change to the method, so that no saved state mixes two
REFINED = "refined"
NO_START = "nothing"  # in place of a method, where no vector steers a teacher


class Round(NamedTuple):
    prompts: int
    skills: int
    replies: int
    steps: int
    rate: float
    sketch_steps: int = 0  # of the steps, those in which a user's replies are fitted alone


FIRST_ROUND = Round(prompts=36, skills=10, replies=64, steps=28, rate=0.0019, sketch_steps=10)
LATER_ROUND = Round(prompts=24, skills=8, replies=24, steps=20, rate=0.0013)

MOST_DEMONSTRATIONS = 6
DEMONSTRATION_TOKENS = 480  # of all of them together
# The steered teachers' strengths, as shares of the residual on three layers.
SHARES = (0.11, 0.17)
# Where the first teacher is a poor one, this share of each target is the chosen answer's own token.
OWN_TOKEN_SHARE = 0.7
STRENGTHS = (1.0, 0.8, 0.6)  # to try in turn, until one does no harm
STYLE_KEPT = 0.5  # the share of its style that a weakened vector must keep


@dataclass(frozen=True)
class Task:
    """What a user has of one style."""

    start: StyleVector  # names the style and the model, and is the result if refining fails
    replies: Sequence[Exchange] = ()
    request: str = ""
    steers: bool = False  # whether `start` steers teachers
    reward: Reward | None = None  # chooses among the answers
    judge: str = ""  # the reward's name
    rounds: int = REFINING_ROUNDS


@dataclass(frozen=True)
class RefiningState:
    """All that refining remembers between rounds."""

    vector: Tensor  # [layer, hidden]
    rounds: int
    lessons: dict[str, int]  # the examples so far, by who wrote their answers
    tokens: int = 0  # that the model has written
    teacher_fault: str = ""
    teacher_answer: str = ""  # one that shows the fault
    teacher_strays: bool = False  # whether most of its answers are unlike the user's replies


class Refiner:
    """Refines styles on one model. What does not depend on the style is made once, and serves every task."""

    def __init__(
        self, lm: LanguageModel, material: Material, template: str | None, system: str | None, seed: int
    ) -> None:
        self._lm = lm
        self._material = material
        self._seed = seed
        self._layers = list(range(1, lm.depth - 1)) or [0]  # llama.cpp can steer neither the first nor the last
        self._residual_rms = torch.tensor(residual_rms(lm, range(lm.depth)))[:, None]
        self._no_vector = torch.zeros(lm.depth, lm.width)
        self.answerer = Answerer(lm, range(lm.depth), template, system, HELD_OUT_TOKENS)
        self.held_out = HeldOutTest(self.answerer, material)
        self._writer = ExampleWriter(self.answerer)
        self._fitter = Fitter(lm, self._layers, self._residual_rms[self._layers], self.answerer.meter)

    def first_state(self) -> RefiningState:
        return RefiningState(self._no_vector[self._layers], rounds=0, lessons={})

    def showing_progress(self, title: str, task: Task, state: RefiningState) -> AbstractContextManager[None]:
        """Return a context that shows a bar for the task's rounds after `state`, and for its result."""
        work = refining_work(task.rounds - state.rounds, has_reward=bool(task.reward))
        return self.answerer.meter.showing(title, work)

    def after_round(self, task: Task, state: RefiningState) -> RefiningState:
        """Return the state after one more round, which depends on nothing but the state before it."""
        seed = f"{self._seed} {task.start.label} {state.rounds}"
        plan = LATER_ROUND if state.rounds else FIRST_ROUND
        replies = self._replies(task)
        teachers = self._teachers(task, list(replies.values()))
        exercises = self._exercises(teachers, replies.keys(), state)
        chooser = Chooser(self._writer, task.reward, self.held_out)
        fitted_replies = Random(seed).sample(list(replies.values()), min(plan.replies, len(replies)))
        examples = [self._writer.from_reply(reply) for reply in fitted_replies]
        steps = plan.steps

        # The teachers write the first round's answers. Later rounds are on-policy: the student writes them.
        if state.rounds == 0:
            answers = chooser.choose(teachers, exercises, seed)
            mistakes = []
            fault, faulty_answer = answers.usual_fault(teachers[0])
            state = replace(state, lessons={REPLIES: len(replies)}, teacher_fault=fault, teacher_answer=faulty_answer)
            if replies:
                # A model often ignores the style of replies that it is shown, and would teach the student to drop it.
                # So the replies are fitted alone at first, and that vector tells which answers are like them.
                sketch = self._fitter.fit(state.vector, examples, plan.sketch_steps, plan.rate, seed)
                steps -= plan.sketch_steps
                alike = self._writer.likelier_under(self._on_all_layers(sketch), answers.chosen)
                most_are_unlike = 2 * len(alike) < len(answers.chosen)
                state = replace(state, vector=sketch, teacher_strays=most_are_unlike)
                answers = answers._replace(chosen=alike)
        else:
            answers = chooser.choose(self._students(task, state), exercises, seed)
            mistakes = answers.mistakes

        lessons = Counter(state.lessons) + Counter(sample.author.name for sample in answers.chosen)
        # Fitting the chosen answers' own tokens keeps a style mild, so it is done only where the teacher is poor.
        asking_mostly_failed = task.reward and lessons[REQUEST] <= lessons[CORPUS]
        teacher_is_poor = state.teacher_strays or asking_mostly_failed
        own_token_share = OWN_TOKEN_SHARE if teacher_is_poor else 0
        examples += self._examples(teachers, answers.chosen, own_token_share, answers.bad_openings)
        examples += self._examples(teachers, mistakes, 0, answers.bad_openings)

        vector = self._fitter.fit(state.vector, examples, steps, plan.rate, seed)
        return replace(
            state,
            vector=vector,
            rounds=state.rounds + 1,
            lessons=dict(lessons),
            tokens=state.tokens + sum(len(sample.tokens) for sample in answers.written),
        )

    def result(self, task: Task, state: RefiningState) -> StyleVector:
        """Return the vector at the highest strength that does no harm and still has the style.

        If there is none, the result is marked as not usable. It is then the start, if there was one.
        """
        trials = []
        for strength in STRENGTHS:
            trial = self.held_out.trial(strength * self._on_all_layers(state.vector))
            trials.append(trial)
            fault = self.held_out.harm_in(trial)
            if not fault:
                break
        tokens = state.tokens + sum(tried.tokens for tried in trials)

        is_weakened = not fault and len(trials) > 1
        if is_weakened and self._has_lost_the_style(task, state, full=trials[0], weakened=trial):
            strength = STRENGTHS[0]
            fault = f"{self.held_out.harm_in(trials[0])}, and a weaker vector loses the style"

        rewards: tuple[float, ...] = ()
        if task.reward:
            unsteered_reward = _mean_reward(task.reward, self.held_out.unsteered)
            steered_reward = _mean_reward(task.reward, trial)
            rewards = (unsteered_reward, steered_reward)
            if not fault and steered_reward <= unsteered_reward:
                fault = "held-out answers have no more of the style than with no vector"
        if not state.lessons:
            fault = "there was no sound answer in the style to learn from"

        start = task.start
        fitted = replace(start, layers=tuple(self._layers), vector=strength * state.vector)
        style = start if fault and start.method != NO_START else fitted
        seen_prompts = self._material.keys() | self._replies(task).keys()
        return replace(
            style.with_metadata({}),
            method=REFINED,
            revision=start.revision,
            count=start.count,
            complete=start.complete,
            residual_share=self._residual_share(style),
            baseline=plain_baseline(self._lm, style.layers, style.vector),
            recommended_strength=0.0 if fault else 1.0,
            strength_from="refining",
            usable=not fault,
            refining=Refining(
                started_from=start.method,
                improved=not fault,
                rounds=state.rounds,
                request=task.request,
                lessons=state.lessons,
                reward_judge=task.judge,
                held_out_rewards=rewards,
                held_out_strength=0.0 if fault else 1.0,
                fault=fault or "",
                teacher_fault=state.teacher_fault,
                teacher_answer=state.teacher_answer,
                seen_prompts=" ".join(sorted(seen_prompts)),
                tokens=tokens,
            ),
        )

    def _has_lost_the_style(self, task: Task, state: RefiningState, full: Trial, weakened: Trial) -> bool:
        """Return whether the weakened vector's answers have too little of the style that the full one's have.

        The style is measured by how much more the teacher prefers them than unsteered answers. A task with a reward is
        checked by that instead, and a teacher that strays from the replies cannot tell.
        """
        if task.reward or state.teacher_strays:
            return False
        teacher = self._teachers(task, list(self._replies(task).values()))[0]

        def preference(trial: Trial) -> float:
            return self._writer.teacher_preference(teacher, trial.prompts, trial.answers)

        unsteered = preference(self.held_out.unsteered)
        full_gain = preference(full) - unsteered
        return full_gain > 0 and preference(weakened) - unsteered < STYLE_KEPT * full_gain

    def _replies(self, task: Task) -> dict[str, Exchange]:
        """Return the replies to fit, by their prompts' keys. They must fit the context, and not be held out."""
        held_out = {prompt_key(prompt) for prompt in self._material.held_out_prompts}
        replies: dict[str, Exchange] = {}
        for reply in task.replies:
            if len(replies) == FIRST_ROUND.replies:
                break
            key = prompt_key(reply.prompt)
            if key not in held_out and self._writer.from_reply(reply).length <= self._writer.context:
                replies.setdefault(key, reply)
        return replies

    def _teachers(self, task: Task, replies: Sequence[Exchange]) -> list[Teacher]:
        """Return the teachers, the most trusted first. Steering overdoes a style and garbles words, so it is last."""
        teachers = []
        if replies:
            teachers.append(Teacher(DEMONSTRATIONS, self._no_vector, task.request, self._demonstrations(replies)))
        elif task.request:
            teachers.append(Teacher(REQUEST, self._no_vector, task.request))
        if task.steers:
            push = self._full_push(task.start)
            teachers += [Teacher(CORPUS, share * push, AS_A_PERSON) for share in SHARES]
        if not teachers:
            raise InputError(f"No reply for {task.start.label!r} fits the context of {self._lm.name}. Shorten them.")
        return teachers

    def _students(self, task: Task, state: RefiningState) -> list[Teacher]:
        """Return the student once for each answer that it is to write.

        A reward needs two answers to choose from. One is greedy, and so shows the loops that sampling hides.
        """
        student = Teacher(STUDENT, self._on_all_layers(state.vector))
        return [replace(student, temperature=0), student] if task.reward else [student]

    def _demonstrations(self, replies: Sequence[Exchange]) -> list[Exchange]:
        """Return the first replies that fit a teacher's context together."""
        room = min(DEMONSTRATION_TOKENS, self._writer.context // 4)
        demonstrations = []
        for reply in replies:
            tokens = sum(map(len, self._lm.encode([last_turn(reply.prompt), reply.reply])))
            if tokens <= room:
                demonstrations.append(reply)
                room -= tokens
        return demonstrations[:MOST_DEMONSTRATIONS]

    def _exercises(self, teachers: Sequence[Teacher], replied: Collection[str], state: RefiningState) -> list[Exercise]:
        """Return this round's prompts and skills, which go on from where the round before it stopped.

        A teacher that strays from the replies could only correct the style away, so then there are just the skills.
        """

        def has_room(exercise: Exercise) -> bool:
            return all(self._writer.has_room(teacher, exercise) for teacher in teachers)

        all_prompts = [Exercise(prompt) for prompt in self._material.prompts]
        all_skills = [Exercise(fact.question, fact) for fact in self._material.skills]
        prompts = list(filter(has_room, all_prompts))
        skills = list(filter(has_room, all_skills))
        if not prompts:
            raise InputError(
                f"The request and the prompts leave no room for an answer in {self._lm.name}. Shorten them."
            )
        unanswered = [exercise for exercise in prompts if prompt_key(exercise.prompt) not in replied]
        # A user's replies are better than any teacher's, and must not be outnumbered.
        first_prompts = FIRST_ROUND.prompts // 2 if replied else FIRST_ROUND.prompts
        prompts = _last_stretch(unanswered, [first_prompts] + [LATER_ROUND.prompts] * state.rounds)
        skills = _last_stretch(skills, [FIRST_ROUND.skills] + [LATER_ROUND.skills] * state.rounds)
        return skills if state.teacher_strays else prompts + skills

    def _examples(
        self, teachers: Sequence[Teacher], samples: Sequence[Sample], own_token_share: float, bad_openings: set[int]
    ) -> list[Example]:
        """Return the samples as examples.

        A teacher sets the targets of its own answers, and the first teacher those of the student's.
        """
        bad_openings = bad_openings | set(end_tokens(self._lm))  # an empty answer is never a good one
        examples = []
        for teacher in teachers:
            answers = [sample for sample in samples if sample.author is teacher]
            if teacher is teachers[0]:
                answers += [sample for sample in samples if sample.author.name == STUDENT]
            for sample, taught in zip(answers, self._writer.taught_by(teacher, answers), strict=True):
                example = taught.trusting_its_answer(own_token_share).penalising_openings(bad_openings)
                if not sample.exercise.fact:  # a word problem is worked by repeating its numbers
                    example = example.penalising_repeats()
                examples.append(example)
        return examples

    def _full_push(self, start: StyleVector) -> Tensor:
        """Return `start` on all layers, scaled to push as hard as the whole residual would on three of them."""
        vector = start.scaled(1).detach()
        if not vector.any():
            raise InputError(f"The vector {start.label!r} is all zeros, and gives refining nothing to start from.")
        target_share = min(1, 3 / len(start.layers)) ** FAST.step_decay
        factor = target_share / max(self._residual_share(start), 1e-4)
        return self._no_vector.index_put((torch.tensor(start.layers),), factor * vector)

    def _on_all_layers(self, vector: Tensor) -> Tensor:
        return self._no_vector.index_put((torch.tensor(self._layers),), vector)

    def _residual_share(self, style: StyleVector) -> float:
        return residual_share(style, self._residual_rms[list(style.layers), 0].tolist())


def no_start(lm: LanguageModel, label: str) -> StyleVector:
    """Return the start for a style that replies or a request teach, which needs no vector."""
    return StyleVector(model=lm.name, label=label, method=NO_START, layers=(0,), vector=torch.zeros(1, lm.width))


def _mean_reward(reward: Reward, trial: Trial) -> float:
    return round(fmean(rewards_of(reward, trial.prompts, trial.answers)), 4)


def _last_stretch(items: Sequence[T], lengths: Sequence[int]) -> list[T]:
    """Go round the items in stretches of these lengths, and return the last."""
    return list(islice(cycle(items), sum(lengths[:-1]), sum(lengths)))
