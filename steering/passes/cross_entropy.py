"""The loss at the output head, and its gradient with respect to the logits. Every path uses this one rule."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from steering.passes.sparsity import Sparsity

FP32_LOGITS_AT_A_TIME = {"cpu": 1 << 19, "other": 1 << 26}  # to stay in a CPU's cache; to keep a GPU busy
GROUP = 32  # the likeliest rivals are sought among the groups with the highest peaks


class Distribution(NamedTuple):
    """A teacher's likeliest tokens at each target, and their probabilities, which add up to 1. Both are [target, k]."""

    tokens: Tensor
    probabilities: Tensor


class CrossEntropy:
    """The losses are exact whatever the sparsity."""

    def __init__(
        self, logits: Tensor, targets: Tensor, softcap: float | None = None, slopes: Tensor | None = None
    ) -> None:
        """Overwrites `logits`, [target, vocabulary].

        Some models cap or scale their head's output. Given that cap, or each logit's slope, the gradient is the head's.
        """
        self._targets, self._softcap, self._slopes = targets[:, None], softcap, slopes
        own = (torch.arange(len(targets), device=targets.device), targets)  # a CPU's `scatter_` would copy all to fp32
        self._own = logits[own][:, None].float()
        self._rivals = logits.index_put_(own, logits.new_tensor(-torch.inf))
        self._stride = max(1, FP32_LOGITS_AT_A_TIME["cpu" if logits.is_cpu else "other"] // logits.shape[1])
        self._peaks, self._best, totals = _summary(logits, self._stride)
        self._lead = self._best + totals.log() - self._own  # the log odds of all rivals together
        self.losses = softplus(self._lead)[:, 0]
        self.is_first_choice = (self._own > self._best)[:, 0]  # half precision makes ties, and a tie is no win

    def sparse_grad(self, chosen: Tensor, sparsity: Sparsity) -> tuple[Tensor, Tensor]:
        """For the `chosen` targets, some tokens and the gradient at their logits: two of [chosen, rival + 1]."""
        assert sparsity.max_rivals
        logits, tokens = self._likeliest(chosen, sparsity.max_rivals + 1)
        odds = (logits - self._best[chosen]).exp()
        floor = odds[:, -1:].clamp(sparsity.cutoff, 0.999)  # under 1, so that rivals which all tie still count
        weights = (odds[:, :-1] - floor).relu()
        missing = self._lead[chosen].sigmoid()  # the rivals' probability
        grad = torch.cat([weights * (missing / weights.sum(dim=1, keepdim=True)), -missing], dim=1)
        logits = torch.cat([logits[:, :-1], self._own[chosen]], dim=1)
        tokens = torch.cat([tokens[:, :-1], self._targets[chosen]], dim=1)
        return tokens, self._at_head(grad, logits, chosen[:, None], tokens)

    def dense_grad(self, chosen: Tensor, sparsity: Sparsity) -> Tensor:
        """The same as [chosen, vocabulary], in the logits' dtype."""
        if sparsity.max_rivals:
            return self.scattered(*self.sparse_grad(chosen, sparsity))
        dense = self._rivals.new_zeros(len(chosen), self._rivals.shape[1])
        for part, rows in zip(dense.split(self._stride), chosen.split(self._stride), strict=True):
            logits, targets, missing = self._rivals[rows].float(), self._targets[rows], self._lead[rows].sigmoid()
            weights = (logits - self._best[rows]).exp_().sub_(sparsity.cutoff).relu_()
            grad = weights.mul_(missing / weights.sum(dim=1, keepdim=True)).scatter_(1, targets, -missing)
            part.copy_(self._at_head(grad, logits.scatter_(1, targets, self._own[rows]), rows))
        return dense

    def candidates(self, count: int) -> Tensor:
        """Return [target, count]: each target's own token, and then its likeliest rivals."""
        rows = torch.arange(len(self._targets), device=self._targets.device)
        _, rivals = self._likeliest(rows, count - 1)
        return torch.cat([self._targets, rivals], dim=1)

    def log_probabilities(self, tokens: Tensor) -> Tensor:
        """Return the model's log-probability of each of `tokens`, which is [target, k]."""
        log_partition = self._own + self.losses[:, None]
        return self._logits_at(tokens.to(self._own.device)) - log_partition

    def grad_toward(self, teacher: Distribution) -> tuple[Tensor, Tensor]:
        """Like `sparse_grad`, for the KL divergence from the teacher at every target.

        The model's distribution is cut to as many tokens as the teacher's, so the gradient vanishes where they agree.
        """
        device = self._own.device
        model_tokens = self.candidates(teacher.tokens.shape[1])
        model_probabilities = self._logits_at(model_tokens).softmax(dim=1)
        tokens = torch.cat([model_tokens, teacher.tokens.to(device)], dim=1)
        grad = torch.cat([model_probabilities, -teacher.probabilities.to(device)], dim=1)
        rows = torch.arange(len(tokens), device=device)
        return tokens, self._at_head(grad, self._logits_at(tokens), rows[:, None], tokens)

    def scattered(self, tokens: Tensor, grad: Tensor) -> Tensor:
        """A sparse gradient as [target, vocabulary], in the logits' dtype."""
        dense, rows = self._rivals.new_zeros(len(tokens), self._rivals.shape[1]), torch.arange(len(tokens))[:, None]
        return dense.index_put_((rows.to(tokens.device), tokens), grad.to(dense.dtype), accumulate=True)

    def _logits_at(self, tokens: Tensor) -> Tensor:
        return torch.where(tokens == self._targets, self._own, self._rivals.gather(1, tokens).float())

    def _likeliest(self, chosen: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """`topk` of the rivals' logits, which over a whole vocabulary would cost a CPU as much as the head itself."""
        vocabulary, groups = self._rivals.shape[1], self._peaks.shape[1]
        best = self._peaks[chosen].topk(min(count, groups), sorted=False).indices
        grouped = _grouped(self._rivals)[chosen[:, None], :, best].flatten(1)
        candidates = torch.cat([grouped, self._rivals[chosen, groups * GROUP :]], dim=1)
        logits, order = candidates.float().topk(min(count, vocabulary))
        in_group = best.gather(1, (order // GROUP).clamp(max=best.shape[1] - 1)) + groups * (order % GROUP)
        return logits, torch.where(order < grouped.shape[1], in_group, order - grouped.shape[1] + groups * GROUP)

    def _at_head(self, grad: Tensor, logits: Tensor, *places: Tensor) -> Tensor:
        if self._slopes is not None:
            return grad * self._slopes[places]
        return grad * (1 - (logits / self._softcap).square().clamp(max=1)) if self._softcap else grad


def _grouped(logits: Tensor) -> Tensor:
    """A view as [target, member, group], less the last few tokens. Strided groups make their peaks quick to find."""
    members = min(GROUP, logits.shape[1])
    return logits[:, : logits.shape[1] // members * members].unflatten(1, (members, -1))


def _summary(logits: Tensor, stride: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each group's peak, the highest logit, and the sum of the odds against that one."""
    peaks = _grouped(logits).amax(dim=1)
    best = peaks.amax(dim=1, keepdim=True).maximum(logits[:, -GROUP:].amax(dim=1, keepdim=True)).float()
    buffer, totals = torch.empty_like(logits[:stride], dtype=torch.float32), torch.empty_like(best)
    for part, own_best, total in zip(*(t.split(stride) for t in (logits, best, totals)), strict=True):
        torch.sum(buffer[: len(part)].copy_(part).sub_(own_best).exp_(), dim=1, keepdim=True, out=total)
    return peaks, best, totals
