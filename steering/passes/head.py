"""The output head, with its backward pass. Its logits are the largest tensor of a step."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from steering.passes.cross_entropy import CrossEntropy
from steering.passes.linear import MakeLinear
from steering.passes.sparsity import Sparsity

PIECE = 2048  # tokens of the vocabulary, on a CPU
PROBE_RANGE = 1000

# Runs a model with the given function as its head. Returns the head's input and the model's logits.
Through = Callable[[Callable[[Tensor], Tensor]], tuple[Tensor, Tensor]]


class Head:
    def __init__(self, module: Any, softcap: float | None, linear: MakeLinear) -> None:
        self.vocabulary = len(module.weight)
        self._weight = module.weight
        self._softcap = softcap
        self._stride = PIECE if module.weight.is_cpu else len(module.weight)
        pieces = module.weight.split(self._stride)
        biases = [None] * len(pieces) if module.bias is None else module.bias.split(self._stride)
        self._pieces = [linear(piece, bias) for piece, bias in zip(pieces, biases, strict=True)]
        self._scratch = threading.local()  # since threads may share a decoder

    @torch.no_grad()
    def logits(self, x: Tensor) -> Tensor:
        """Return the logits, which are valid only until the next call."""
        if len(self._pieces) == 1:
            logits = self._pieces[0].forward(x)
        else:
            logits = self._buffer_for(x)
            for piece, columns in zip(self._pieces, logits.split(self._stride, dim=1), strict=True):
                columns.copy_(piece.forward(x))
        if self._softcap:
            logits.div_(self._softcap).tanh_().mul_(self._softcap)
        return logits

    def _buffer_for(self, x: Tensor) -> Tensor:
        """Return room for the logits. One buffer is reused, since mapping fresh pages takes a tenth of a step."""
        if len(getattr(self._scratch, "buffer", ())) < len(x):
            rows = len(x) * 5 // 4  # Spare rows cost nothing until they are touched.
            self._scratch.buffer = x.new_empty(rows, self.vocabulary)
        return self._scratch.buffer[: len(x)]

    def cross_entropy(self, x: Tensor, targets: Tensor) -> CrossEntropy:
        return CrossEntropy(self.logits(x), targets, self._softcap)

    def backward(self, loss: CrossEntropy, chosen: Tensor, sparsity: Sparsity) -> Tensor:
        """Return the gradient of the `chosen` targets' losses at the head's input."""
        if sparsity.max_rivals:
            return self.sparse_backward(*loss.sparse_grad(chosen, sparsity))
        grads = loss.dense_grad(chosen, sparsity).split(self._stride, dim=1)
        parts = [piece.backward(grad.contiguous()) for piece, grad in zip(self._pieces, grads, strict=True)]
        return torch.stack(parts).sum(dim=0)

    def sparse_backward(self, tokens: Tensor, grad: Tensor) -> Tensor:
        """Return the gradient at the head's input, given that at the logits of a few `tokens`."""
        return embedding_bag(tokens, self._weight, mode="sum", per_sample_weights=grad.to(self._weight.dtype))


class LogitTransform:
    """Follows what a model of unknown architecture does to its head's output, which it does to each logit alone.

    Most models only scale the logits, and a probe finds the factor. For the others, autograd finds each slope.
    """

    def __init__(self) -> None:
        self._is_probed = False
        self._scale: float | None = None  # None if the model does more than scale

    def logits(self, through: Through, head: Head) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the head's input, the model's logits, and their slopes at the head's output, unless all are 1."""
        probe = partial(_probe_logits, head.vocabulary)
        if not self._is_probed:
            self._scale = _scale_of(through, probe)
            self._is_probed = True
        if not self._scale:
            return _by_autograd(through, head)

        head_input, _ = through(probe)
        logits = head.logits(head_input.detach())
        if self._scale == 1:
            return head_input, logits, None
        slopes = logits.new_full((), self._scale, dtype=torch.float32).expand_as(logits)
        return head_input, logits.mul_(self._scale), slopes


def _probe_logits(vocabulary: int, head_input: Tensor) -> Tensor:
    """Stand in for the head, with one row of logits that is wide enough to show any cap."""
    return torch.linspace(-PROBE_RANGE, PROBE_RANGE, vocabulary, device=head_input.device)[None]


def _scale_of(through: Through, probe: Callable[[Tensor], Tensor]) -> float | None:
    head_input, logits = through(probe)
    head_output = probe(head_input)
    scale = float(logits[0, 0] / -PROBE_RANGE)
    only_scales = logits.shape == head_output.shape and logits.float().allclose(scale * head_output)
    return scale if only_scales else None


def _by_autograd(through: Through, head: Head) -> tuple[Tensor, Tensor, Tensor]:
    head_outputs: list[Tensor] = []

    def watched_head(x: Tensor) -> Tensor:
        head_outputs.append(head.logits(x).detach().requires_grad_())
        return head_outputs[0]

    head_input, logits = through(watched_head)
    ones = logits.new_ones(()).expand_as(logits)
    [slopes] = torch.autograd.grad(logits, head_outputs, ones)
    return head_input, logits.detach(), slopes
