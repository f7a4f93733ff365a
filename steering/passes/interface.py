"""The one interface through which training and recording see a model."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from steering.passes.cross_entropy import Distribution
from steering.passes.packing import Rows
from steering.passes.sparsity import Sparsity


class Prefill(NamedTuple):
    """The unsteered model's states for some rows. Each field has a tensor for each row."""

    prefix_states: Sequence[Tensor]  # [position, ...], the work that no vector changes
    residuals: Sequence[Tensor]  # fp32 [position, layer, hidden] at the steered layers, if asked for


class TokenScores(NamedTuple):
    """A steered model's scores for some target tokens, which are predicted at the last positions of their rows."""

    losses: Tensor  # [target], cross-entropy in nats and fp32
    is_first_choice: Tensor  # [target]
    # Returns the gradient of each given row's summed loss with respect to its vector: [row, layer, hidden].
    gradient: Callable[[list[int]], Tensor]
    # Returns the gradient of the summed KL divergence from a teacher, for a vector shared by all rows: [layer, hidden].
    gradient_toward: Callable[[Distribution], Tensor]


class Passes(Protocol):
    """A model with its steered layers chosen."""

    name: str
    is_packed: bool  # if not, padding costs as much as real tokens
    shares_prefixes: bool  # whether `prefill` reads a prefix that rows share only once

    def prefill(self, rows: Rows, *, record: bool = False) -> Prefill:
        """Run the blocks up to the first steered layer, or with `record` up to the last."""

    def score(
        self, rows: Rows, prefix_states: Sequence[Tensor], vectors: Tensor, targets: Rows, sparsity: Sparsity
    ) -> TokenScores:
        """Steer each row by its vector, and score its targets. `vectors` is [row, layer, hidden].

        One gradient may be taken of the result, before the next `score`.
        """
