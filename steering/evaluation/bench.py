"""Putting the prompts to the model under many settings, and scoring each answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from steering.evaluation.answering import Answerer, Question
from steering.evaluation.baselines import PROMPTED, RANDOM, random_like
from steering.evaluation.encoders import Reader
from steering.evaluation.geometry import spread
from steering.evaluation.judges import Judge
from steering.evaluation.prompt_sets import PromptSet
from steering.evaluation.scores import Answer, Setting
from steering.style import StyleVector

SWEEP, TEST = "sweep", "test"

Arm = tuple[str, str]  # a method and a label


@dataclass
class Bench:
    answerer: Answerer
    prompts: Sequence[PromptSet]  # the kind that decides comes first
    judges: Sequence[Judge]
    embed: Reader
    requests: Mapping[str, str]  # by label, for `prompted`
    styles: Mapping[Arm, StyleVector] = field(default_factory=dict)  # for `random`, the vector whose size it takes

    def answers(self, settings: Sequence[Setting], stage: str) -> list[Answer]:
        cases = [
            (setting, prompts.kind, prompt)
            for setting in settings
            for prompts in self.prompts
            for prompt in (prompts.sweep if stage == SWEEP else prompts.test)
        ]
        replies = self.answerer.replies([self._question(setting, prompt) for setting, _, prompt in cases])
        texts = [reply.text.strip() for reply in replies]
        styles = [judge.score(texts) for judge in self.judges]
        cosines = (self.embed(texts) * self.embed([prompt for _, _, prompt in cases])).sum(axis=1)
        answers = []
        for row, ((setting, kind, prompt), reply) in enumerate(zip(cases, replies, strict=True)):
            is_answer = bool(texts[row])  # saying nothing must not win
            style = {
                judge.name: is_answer * float(scores[row, judge.labels.index(setting.label)])
                for judge, scores in zip(self.judges, styles, strict=True)
            }
            answers.append(Answer(setting, stage, kind, prompt, reply, style, is_answer * float(cosines[row])))
        return answers

    def share(self, setting: Setting) -> float:
        """What the setting adds, as a share of the residual's size."""
        style = self.styles.get((setting.method, setting.label))
        return setting.strength * float(style.metadata["residual_share"]) if style else 0.0

    def _question(self, setting: Setting, prompt: str) -> Question:
        method, label, strength = setting
        if (method, label) not in self.styles:
            nothing = torch.zeros(len(self.answerer.layers), self.answerer.lm.width)
            return Question(prompt, nothing, self.requests[label] if method == PROMPTED else "")
        vector = spread(self.styles[method, label], self.answerer.layers)
        # A new direction for each prompt, so that the interval covers the luck of the draw too.
        return Question(prompt, strength * (random_like(vector, prompt) if method == RANDOM else vector))
