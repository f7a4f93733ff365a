"""A vector's strength and worth, on prompts and questions that it was not trained on."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from torch import Tensor

from steering.evaluation.facts import Fact
from steering.evaluation.scores import BUDGET
from trainer.refining.policy import Policy
from trainer.refining.recipe import STRENGTHS
from trainer.refining.reward import Reward, rewards_of

TRIED = 2  # of the strongest strengths that keep the facts


class Worth(NamedTuple):
    """In the order of what matters."""

    keeps_facts: bool
    reward: float
    strength: float


def worth(
    vector: Tensor,
    policy: Policy,
    reward: Reward,
    prompts: Sequence[str],
    facts: Sequence[Fact],
    ladder: Sequence[float] = STRENGTHS,
) -> Worth:
    """At the best strength, with greedy answers. Damage grows with strength, so those below a sound one are sound."""

    def keeps_facts(strength: float) -> bool:
        answers = map(policy.text, policy.answers(facts, (strength * vector).expand(len(facts), -1, -1)))
        return not facts or BUDGET.keeps_facts(fmean(map(Fact.is_stated_in, facts, answers)))

    first = next((place for place, strength in enumerate(ladder) if keeps_facts(strength)), None)
    strengths = ladder[-1:] if first is None else ladder[first : first + TRIED]
    vectors = vector.new_tensor(strengths).repeat_interleave(len(prompts))[:, None, None] * vector
    asked = list(prompts) * len(strengths)
    rewards = rewards_of(reward, asked, list(map(policy.text, policy.answers(asked, vectors))))
    means = rewards.reshape(len(strengths), -1).mean(axis=1).tolist()
    return max(Worth(first is not None, *own) for own in zip(means, strengths, strict=True))
