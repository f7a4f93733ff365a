"""How much work a stage is, in the unit of `steering.progress`. Times left come from these estimates.

The constants are averages of default runs on SmolLM2-135M and OLMo-2-1B.
"""

from typing import NamedTuple

from steering.progress import SCORED_TOKEN, WRITTEN_TOKEN

TRAINED_TOKEN = 0.9  # for each step of a sentence, which goes forward and back through the upper blocks alone

SWEPT_STRENGTHS = 3  # that a sweep usually tries for a vector
SHARE_OF_LIMIT = 0.9  # that a whole answer usually takes of its tokens
QUESTION_WORK = 20  # for a fact, which has a short answer and is asked only if the unsteered model knows it
EXERCISE_WORK = 70  # likewise for an exercise


class ComparisonSize(NamedTuple):
    """The counts that decide a comparison's work. The defaults are those of the bundled prompts and questions."""

    vectors: int
    baselines: int  # the settings that are tested beside the vectors, for all classes together
    answer_tokens: int
    fixed_strengths: int = 0
    sweep_prompts: int = 12
    test_prompts: int = 24
    chats: int = 8
    sweep_facts: int = 40
    test_facts: int = 40
    exercises: int = 20

    @property
    def answers(self) -> int:
        sweep = self._swept_settings * (self.sweep_prompts + self.sweep_facts)
        return sweep + self._tested_settings * (self.test_prompts + self.chats + self.test_facts)

    @property
    def work(self) -> float:
        answer_work = SHARE_OF_LIMIT * self.answer_tokens * (WRITTEN_TOKEN + SCORED_TOKEN)
        # A sweep gives up on about half of its answers, unless its strengths are fixed.
        swept_prompts = self.sweep_prompts if self.fixed_strengths else self.sweep_prompts / 2
        sweep = swept_prompts * answer_work + self.sweep_facts * QUESTION_WORK
        test = self.test_prompts * answer_work + self.test_facts * QUESTION_WORK
        # About half of the settings go on to the chats and exercises.
        finals = (self.chats * answer_work + self.exercises * EXERCISE_WORK) / 2
        return self._swept_settings * sweep + self._tested_settings * (test + finals)

    @property
    def _swept_settings(self) -> int:
        """The unsteered model is one more setting in each stage."""
        return (self.fixed_strengths or SWEPT_STRENGTHS) * self.vectors + 1

    @property
    def _tested_settings(self) -> int:
        return self.vectors + self.baselines + 1
