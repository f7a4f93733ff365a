"""The one interface through which training and recording see a model."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from steering.passes.cross_entropy import Distribution
from steering.passes.packing import Rows
from steering.passes.sparsity import Sparsity


class Prefill(NamedTuple):
    """What the unsteered model makes of some rows. Each field has a tensor for each row."""

    prefix_states: Sequence[Tensor]  # [position, ...], the work that no vector changes
    residuals: Sequence[Tensor]  # fp32 [position, layer, hidden] at the steered layers, if asked for


class TokenScores(NamedTuple):
    """What a steered model makes of some target tokens, which follow the last positions of their rows."""

    losses: Tensor  # [target], cross-entropy in nats and fp32
    is_first_choice: Tensor  # [target]
    gradient: Callable[[list[int]], Tensor]  # for these rows, of each one's summed loss: [row, layer, hidden]
    # Of the summed KL divergence from a teacher, for one vector that all rows share: [layer, hidden].
    gradient_toward: Callable[[Distribution], Tensor]


class Passes(Protocol):
    """A model with its steered layers chosen."""

    name: str
    is_packed: bool  # or else padding costs as much as real tokens
    shares_prefixes: bool  # in `prefill`

    def prefill(self, rows: Rows, *, record: bool = False) -> Prefill:
        """Run the blocks up to the first steered layer, or with `record` up to the last."""

    def score(
        self, rows: Rows, prefix_states: Sequence[Tensor], vectors: Tensor, targets: Rows, sparsity: Sparsity
    ) -> TokenScores:
        """Steer each row by its own of `vectors`, [row, layer, hidden], and score its targets.

        One gradient may be taken of the result, before the next `score`.
        """
