"""The loss at the output head, and its gradient with respect to the logits. Every path uses this one rule."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from steering.passes.sparsity import Sparsity

FP32_LOGITS_AT_A_TIME = {"cpu": 1 << 19, "other": 1 << 26}  # to stay in a CPU's cache; to keep a GPU busy
GROUP = 32  # tokens in a group; the likeliest rivals are sought among the groups with the highest peaks


class Distribution(NamedTuple):
    """A teacher's likeliest tokens at each target, and their probabilities, which add up to 1. Both are [target, k]."""

    tokens: Tensor
    probabilities: Tensor


class CrossEntropy:
    """The losses of some target tokens, and their gradient. A target's *rivals* are all other tokens.

    The losses are exact. A `Sparsity` approximates only the gradient.
    """

    def __init__(
        self, logits: Tensor, targets: Tensor, softcap: float | None = None, slopes: Tensor | None = None
    ) -> None:
        """`logits` is [target, vocabulary], and is overwritten.

        Some models cap or scale their head's output. Given that cap, or each logit's slope, the gradients are taken
        with respect to the head's output before the cap or scale.
        """
        self._targets = targets[:, None]
        self._softcap = softcap
        self._slopes = slopes

        # These indices serve `index_put_`, since a CPU's `scatter_` would copy all logits to fp32.
        at_targets = (torch.arange(len(targets), device=targets.device), targets)
        self._target_logits = logits[at_targets][:, None].float()
        self._rival_logits = logits.index_put_(at_targets, logits.new_tensor(-torch.inf))

        logits_at_a_time = FP32_LOGITS_AT_A_TIME["cpu" if logits.is_cpu else "other"]
        self._chunk_rows = max(1, logits_at_a_time // logits.shape[1])
        self._group_peaks, self._best_rival, summed_odds = _softmax_statistics(logits, self._chunk_rows)

        # These are the log odds of all rivals together against the target.
        self._rival_log_odds = self._best_rival + summed_odds.log() - self._target_logits
        self.losses = softplus(self._rival_log_odds)[:, 0]
        # Half precision makes ties, and a tie is no win.
        self.is_first_choice = (self._target_logits > self._best_rival)[:, 0]

    def sparse_grad(self, chosen: Tensor, sparsity: Sparsity) -> tuple[Tensor, Tensor]:
        """Return some tokens for each `chosen` target, and the gradient at their logits.

        Both are [chosen, max_rivals + 1]. The likeliest rivals come first, and the target last.
        """
        assert sparsity.max_rivals
        # The one extra rival sets the floor.
        logits, tokens = self._likeliest_rivals(chosen, sparsity.max_rivals + 1)
        odds = (logits - self._best_rival[chosen]).exp()
        floor = odds[:, -1:].clamp(sparsity.cutoff, 0.999)  # under 1, so that rivals which all tie still count
        weights = (odds[:, :-1] - floor).relu()
        rival_probability = self._rival_log_odds[chosen].sigmoid()
        rival_grad = weights * (rival_probability / weights.sum(dim=1, keepdim=True))

        grad = torch.cat([rival_grad, -rival_probability], dim=1)
        logits = torch.cat([logits[:, :-1], self._target_logits[chosen]], dim=1)
        tokens = torch.cat([tokens[:, :-1], self._targets[chosen]], dim=1)
        return tokens, self._grad_at_head(grad, logits, chosen[:, None], tokens)

    def dense_grad(self, chosen: Tensor, sparsity: Sparsity) -> Tensor:
        """Return the gradient for the `chosen` targets as [chosen, vocabulary], in the logits' dtype."""
        if sparsity.max_rivals:
            return self.scattered(*self.sparse_grad(chosen, sparsity))
        dense = self._rival_logits.new_zeros(len(chosen), self._rival_logits.shape[1])
        for chunk, rows in zip(dense.split(self._chunk_rows), chosen.split(self._chunk_rows), strict=True):
            logits = self._rival_logits[rows].float()
            targets = self._targets[rows]
            rival_probability = self._rival_log_odds[rows].sigmoid()
            weights = (logits - self._best_rival[rows]).exp_().sub_(sparsity.cutoff).relu_()
            grad = weights.mul_(rival_probability / weights.sum(dim=1, keepdim=True))
            grad.scatter_(1, targets, -rival_probability)
            logits.scatter_(1, targets, self._target_logits[rows])
            chunk.copy_(self._grad_at_head(grad, logits, rows))
        return dense

    def candidates(self, count: int) -> Tensor:
        """Return [target, count]: each target's own token, and then its likeliest rivals."""
        rows = torch.arange(len(self._targets), device=self._targets.device)
        _, rivals = self._likeliest_rivals(rows, count - 1)
        return torch.cat([self._targets, rivals], dim=1)

    def log_probabilities(self, tokens: Tensor) -> Tensor:
        """Return the model's log-probability of each of `tokens`, which is [target, k]."""
        log_partition = self._target_logits + self.losses[:, None]
        return self._logits_at(tokens.to(self._target_logits.device)) - log_partition

    def grad_toward(self, teacher: Distribution) -> tuple[Tensor, Tensor]:
        """Return tokens and a gradient as `sparse_grad` does, for the KL divergence from the teacher at every target.

        The model's distribution is cut to as many tokens as the teacher's, so the gradient vanishes where they agree.
        """
        device = self._target_logits.device
        model_tokens = self.candidates(teacher.tokens.shape[1])
        model_probabilities = self._logits_at(model_tokens).softmax(dim=1)
        tokens = torch.cat([model_tokens, teacher.tokens.to(device)], dim=1)
        grad = torch.cat([model_probabilities, -teacher.probabilities.to(device)], dim=1)
        rows = torch.arange(len(tokens), device=device)
        return tokens, self._grad_at_head(grad, self._logits_at(tokens), rows[:, None], tokens)

    def scattered(self, tokens: Tensor, grad: Tensor) -> Tensor:
        """Return a sparse gradient as [target, vocabulary], in the logits' dtype."""
        dense = self._rival_logits.new_zeros(len(tokens), self._rival_logits.shape[1])
        rows = torch.arange(len(tokens))[:, None].to(tokens.device)
        return dense.index_put_((rows, tokens), grad.to(dense.dtype), accumulate=True)

    def _logits_at(self, tokens: Tensor) -> Tensor:
        return torch.where(tokens == self._targets, self._target_logits, self._rival_logits.gather(1, tokens).float())

    def _likeliest_rivals(self, chosen: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return the logits and the tokens of the `count` likeliest rivals of each chosen target.

        `topk` over a whole vocabulary would cost a CPU as much as the head itself. So it runs only over the groups with
        the highest peaks, and the last few tokens, which are in no group.
        """
        vocabulary = self._rival_logits.shape[1]
        group_count = self._group_peaks.shape[1]
        first_ungrouped = group_count * GROUP

        best_groups = self._group_peaks[chosen].topk(min(count, group_count), sorted=False).indices
        grouped_logits = _grouped(self._rival_logits)[chosen[:, None], :, best_groups].flatten(1)
        candidates = torch.cat([grouped_logits, self._rival_logits[chosen, first_ungrouped:]], dim=1)
        logits, columns = candidates.float().topk(min(count, vocabulary))

        # Turn columns of `candidates` back into tokens. Member m of group g is the token g + group_count * m.
        groups = best_groups.gather(1, (columns // GROUP).clamp(max=best_groups.shape[1] - 1))
        grouped_tokens = groups + group_count * (columns % GROUP)
        is_grouped = columns < grouped_logits.shape[1]
        ungrouped_tokens = columns - grouped_logits.shape[1] + first_ungrouped
        return logits, torch.where(is_grouped, grouped_tokens, ungrouped_tokens)

    def _grad_at_head(self, grad: Tensor, logits: Tensor, *indices: Tensor) -> Tensor:
        """Carry a gradient at some `logits` back through the cap or scale. `indices` picks them out of all logits."""
        if self._slopes is not None:
            return grad * self._slopes[indices]
        if self._softcap:
            return grad * (1 - (logits / self._softcap).square().clamp(max=1))
        return grad


def _grouped(logits: Tensor) -> Tensor:
    """Return a view as [target, member, group], which leaves out the last few tokens.

    The groups are strided, which makes their peaks quick to find.
    """
    members = min(GROUP, logits.shape[1])
    grouped_count = logits.shape[1] // members * members
    return logits[:, :grouped_count].unflatten(1, (members, -1))


def _softmax_statistics(logits: Tensor, chunk_rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each group's peak, the highest logit, and the sum of exp(logit - highest), for each target."""
    group_peaks = _grouped(logits).amax(dim=1)
    highest_grouped = group_peaks.amax(dim=1, keepdim=True)
    highest_of_last = logits[:, -GROUP:].amax(dim=1, keepdim=True)  # these include the tokens that are in no group
    highest = highest_grouped.maximum(highest_of_last).float()

    buffer = torch.empty_like(logits[:chunk_rows], dtype=torch.float32)
    summed_odds = torch.empty_like(highest)
    chunks = zip(logits.split(chunk_rows), highest.split(chunk_rows), summed_odds.split(chunk_rows), strict=True)
    for chunk, chunk_highest, chunk_sums in chunks:
        odds = buffer[: len(chunk)].copy_(chunk).sub_(chunk_highest).exp_()
        torch.sum(odds, dim=1, keepdim=True, out=chunk_sums)
    return group_peaks, highest, summed_odds
