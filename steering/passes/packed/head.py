"""The output head and the cross-entropy, a piece of the vocabulary at a time, so that the logits stay in the cache."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, softplus

from steering.passes.packed.linear import FrozenLinear

PIECE = 2048
NO_CHANCE = -1e30  # a logit; minus infinity would give NaN in a piece that holds only the target


class Head:
    """A target's *rivals* are all other tokens. `steering.passes` explains the cutoff."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self._pieces = [FrozenLinear(partial(torch.detach, piece)) for piece in weight.split(PIECE)]

    def read(self, x: Tensor, targets: Tensor, cutoff: float) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
        """Each target's loss, whether it is the first choice, and a way to the gradient at some rows of `x`."""
        best, total = torch.full((len(x),), NO_CHANCE), torch.zeros(len(x))  # of the rivals so far
        close = []
        for first, logits in self._rival_logits(x, targets):
            peak = logits.amax(dim=1)
            before, best = best, best.maximum(peak)
            odds = logits.sub_(best[:, None]).exp_()  # against the best rival
            total = total * (before - best).exp() + odds.sum(dim=1)
            if cutoff:  # the best only rises, so this keeps every rival that will count
                near = ((peak - best).exp() > cutoff).nonzero()[:, 0]
                place, column = (odds[near] > cutoff).nonzero().T
                row = near[place]
                close.append((row, first + column, odds[row, column], best[row]))
        own = (x * self._weight[targets]).sum(dim=1)
        lead = best + total.log() - own  # the log odds of all rivals together

        def gradient(chosen: Tensor) -> Tensor:
            """The rivals' probability, times their mean row of the head minus the target's."""
            if cutoff:
                row, token, odds, best_then = map(torch.cat, zip(*close, strict=True))
                mean = self._mean_of_few(row, token, (odds * (best_then - best[row]).exp() - cutoff).relu(), len(x))
                mean = mean[chosen]
            else:
                mean = self._mean_of_all(x[chosen], targets[chosen], (lead + own)[chosen])
            return lead[chosen, None].sigmoid() * (mean - self._weight[targets[chosen]])

        return softplus(lead), own > best, gradient

    def _rival_logits(self, x: Tensor, targets: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Each piece's first token and logits."""
        piece_of, column_of = targets // PIECE, targets % PIECE
        for index, piece in enumerate(self._pieces):
            logits, [here] = piece.forward(x), (piece_of == index).nonzero().T
            logits[here, column_of[here]] = NO_CHANCE
            yield index * PIECE, logits

    def _mean_of_few(self, row: Tensor, token: Tensor, weights: Tensor, rows: int) -> Tensor:
        row, order = row.sort(stable=True)
        starts = torch.searchsorted(row, torch.arange(rows))
        sums = embedding_bag(token[order], self._weight, starts, mode="sum", per_sample_weights=weights[order])
        return sums / torch.zeros(rows).index_add_(0, row, weights[order])[:, None]

    def _mean_of_all(self, x: Tensor, targets: Tensor, log_total: Tensor) -> Tensor:
        mean = torch.zeros_like(x)
        for piece, (_, logits) in zip(self._pieces, self._rival_logits(x, targets), strict=True):
            mean += piece.backward(logits.sub_(log_total[:, None]).exp_())
        return mean
