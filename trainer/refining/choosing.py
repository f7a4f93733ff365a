"""Which answers to learn from: the sound ones, and where there is a reward, those that it finds in the style."""

from collections import Counter
from collections.abc import Sequence
from math import inf
from statistics import fmean
from typing import NamedTuple

import numpy as np

from steering.evaluation.evaluator import PLAIN_QUANTILE
from steering.model.prompts import last_turn
from trainer.refining.examples import ExampleWriter, Exercise, Sample
from trainer.refining.held_out import DECLINES, LOOPS, ONE_WORD, SYMBOLS, HeldOutTest, fault_of
from trainer.refining.reward import Reward, rewards_of
from trainer.refining.teachers import Teacher

WRONG = "gives wrong answers"
BAD_TEACHER = 0.25  # the share of faulty answers past which a teacher is named as a cause


class BestAnswers(NamedTuple):
    written: list[Sample]
    chosen: list[Sample]  # the best sound answer to each exercise that has one

    @property
    def mistakes(self) -> list[Sample]:
        """Return the answers that began well but then looped or were wrong, which a teacher's targets can correct."""
        return [sample for sample in self.written if fault_in(sample) in (LOOPS, WRONG)]

    @property
    def bad_openings(self) -> set[int]:
        """Return the first tokens of the answers that were faulty from their start."""
        faulty = [sample for sample in self.written if fault_in(sample) in (DECLINES, ONE_WORD, SYMBOLS)]
        return {sample.tokens[0] for sample in faulty if sample.tokens}

    def usual_fault(self, teacher: Teacher) -> tuple[str, str]:
        """Return what the teacher often does wrong and an answer that shows it, or two empty texts.

        Wrong facts do not count, since any model has some.
        """
        answers = [sample for sample in self.written if sample.author is teacher and not sample.exercise.fact]
        faulty = [sample for sample in answers if fault_in(sample)]
        if len(faulty) <= BAD_TEACHER * len(answers):
            return "", ""
        [(fault, count)] = Counter(map(fault_in, faulty)).most_common(1)
        shown = next(sample for sample in faulty if fault_in(sample) == fault)
        return f"{fault} for {count} of {len(answers)} prompts", shown.text


def fault_in(sample: Sample) -> str | None:
    if sample.exercise.fact and sample.is_finished:  # one word is a sound answer here, if it is the right one
        return None if sample.is_right else WRONG
    return fault_of(sample.text, sample.tokens)


class Chooser:
    def __init__(self, writer: ExampleWriter, reward: Reward | None, held_out: HeldOutTest) -> None:
        self._writer = writer
        self._reward = reward
        self._usual_reward = 0.0  # the mean over unsteered answers
        self._clear_reward = 0.0  # an answer above this is clearly in the style, since few unsteered ones are
        if reward:
            # A reward may grow with an answer's length, so these are cut to the length of a sample.
            answers = [writer.cut_like_a_sample(answer) for answer in held_out.unsteered.answers]
            unsteered_rewards = rewards_of(reward, held_out.unsteered.prompts, answers)
            self._usual_reward = fmean(unsteered_rewards)
            self._clear_reward = max(self._usual_reward, float(np.quantile(unsteered_rewards, PLAIN_QUANTILE)))

    def choose(self, authors: Sequence[Teacher], exercises: Sequence[Exercise], seed: str) -> BestAnswers:
        """Have the authors answer in turn, each only where no answer so far is clearly in the style."""
        written: list[Sample] = []
        best: dict[int, Sample] = {}
        best_rewards = [self._usual_reward] * len(exercises)
        for turn, author in enumerate(authors):
            places = [place for place, reward in enumerate(best_rewards) if reward <= self._clear_reward]
            samples = self._writer.sample(author, [exercises[place] for place in places], f"{seed} {turn}")
            written += samples
            sound = {place: sample for place, sample in zip(places, samples, strict=True) if not fault_in(sample)}
            rewards = self._rewards(list(sound.values()))
            for place, reward in zip(sound, rewards, strict=True):
                if reward > best_rewards[place]:
                    best[place] = sound[place]
                    best_rewards[place] = reward
        return BestAnswers(written, list(best.values()))

    def _rewards(self, samples: Sequence[Sample]) -> list[float]:
        """Return the rewards of sound answers.

        With no reward function they are all infinite. So is that of a right answer to a question, to keep the skill.
        """
        if not self._reward:
            return [inf] * len(samples)
        prompts = [last_turn(sample.exercise.prompt) for sample in samples]
        rewards = rewards_of(self._reward, prompts, [sample.text for sample in samples])
        return [inf if sample.is_right else reward for sample, reward in zip(samples, rewards, strict=True)]
