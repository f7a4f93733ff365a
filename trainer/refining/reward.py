"""Which answers to learn from, where a corpus with no prompts or a user's function defines the style."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from steering.errors import InputError
from steering.evaluation.answering import Answerer
from steering.evaluation.encoders import load_embedder
from steering.evaluation.evaluator import Case, Evaluator
from steering.evaluation.judges import COMBINED, fitted_judges
from trainer.refining.held_out import Trial

Reward = Callable[[list[str], list[str]], Sequence[float]]  # from prompts and their answers to a number for each

JUDGE = COMBINED
CLEAR_STYLE = 4.0  # log-odds above the plain answers'. Past that, more style earns little


class CorpusRewards:
    def __init__(
        self, answerer: Answerer, sentences: Iterable[tuple[str, str]], unsteered: Trial, embedding_model: str
    ) -> None:
        examples = [(text, str(label)) for text, label in sentences]
        classes = defaultdict(list)
        for text, label in examples:
            classes[label].append(text)
        if len(classes) < 2:
            raise InputError(
                "The reward's judge tells one class from the others, so it needs sentences of two classes."
            )
        embed = load_embedder(embedding_model, answerer.lm.device)
        self._plain_answers = unsteered.answers
        self._judge = fitted_judges([JUDGE], embed, examples)[JUDGE]
        plain = dict(zip(unsteered.prompts, unsteered.answers, strict=True))
        self._evaluator = Evaluator(answerer, [], embed, dict(classes), plain)

    def toward(self, label: str) -> Reward:
        """Return the reward for one class, which runs from 0 to 1.

        An answer gets 0 if it has a flaw, or no more of the style than plain answers have.
        """
        if label not in self._judge.labels:
            raise InputError(f"No sentence has the vector's label, {label!r}. Give some, or a reward of your own.")
        plain_odds = self._judge.log_odds(self._plain_answers, label).mean()

        def reward(prompts: list[str], answers: list[str]) -> list[float]:
            gains = self._judge.log_odds(answers, label) - plain_odds
            rewards = np.tanh(gains / CLEAR_STYLE).clip(min=0)
            rows = np.flatnonzero(rewards)  # flaws are costly to find, so only these answers are checked
            flaws = self._evaluator.flaws([Case(label, prompts[row], answers[row]) for row in rows])
            for row, flaw in zip(rows, flaws, strict=True):
                if flaw:
                    rewards[row] = 0
            # A resumed run forms other batches, and their rounding errors must not break a tie differently.
            return rewards.round(3).tolist()

        return reward


def rewards_of(reward: Reward, prompts: Sequence[str], answers: Sequence[str]) -> list[float]:
    """Return the answers' rewards, checked, since the function may be a user's."""
    if not answers:
        return []
    returned = reward(list(prompts), list(answers))
    try:
        values = [float(value) for value in returned]
    except (TypeError, ValueError):
        values = []
    if len(values) != len(answers) or not np.isfinite(values).all():
        raise InputError("A reward takes a list of prompts and a list of answers, and gives a finite number for each.")
    return values
