"""The output head, with its backward pass. Its logits are the largest tensor of a step."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from steering.passes.cross_entropy import CrossEntropy
from steering.passes.linear import MakeLinear
from steering.passes.sparsity import Sparsity

PIECE = 2048  # tokens of the vocabulary, on a CPU

# Runs a model with the given function as its head. Returns the head's input and the model's logits.
Through = Callable[[Callable[[Tensor], Tensor]], tuple[Tensor, Tensor]]


class Head:
    def __init__(self, module: Any, softcap: float | None, linear: MakeLinear) -> None:
        self._weight, self._softcap, self.vocabulary = module.weight, softcap, len(module.weight)
        self._stride = PIECE if module.weight.is_cpu else len(module.weight)
        pieces = module.weight.split(self._stride)
        biases = [None] * len(pieces) if module.bias is None else module.bias.split(self._stride)
        self._pieces = [linear(piece, bias) for piece, bias in zip(pieces, biases, strict=True)]
        self._scratch = threading.local()  # since threads may share a decoder

    @torch.no_grad()
    def logits(self, x: Tensor) -> Tensor:
        """Valid until the next call. A CPU's are in one buffer, since mapping fresh pages takes a tenth of a step."""
        if len(self._pieces) == 1:
            logits = self._pieces[0].forward(x)
        else:
            if len(getattr(self._scratch, "buffer", ())) < len(x):
                self._scratch.buffer = x.new_empty(
                    len(x) * 5 // 4, len(self._weight)
                )  # pages that are never touched are free
            logits = self._scratch.buffer[: len(x)]
            for piece, columns in zip(self._pieces, logits.split(self._stride, dim=1), strict=True):
                columns.copy_(piece.forward(x))
        return logits.div_(self._softcap).tanh_().mul_(self._softcap) if self._softcap else logits

    def cross_entropy(self, x: Tensor, targets: Tensor) -> CrossEntropy:
        return CrossEntropy(self.logits(x), targets, self._softcap)

    def backward(self, loss: CrossEntropy, chosen: Tensor, sparsity: Sparsity) -> Tensor:
        """The gradient of the `chosen` targets' losses at the head's input."""
        if sparsity.max_rivals:
            return self.sparse_backward(*loss.sparse_grad(chosen, sparsity))
        grads = loss.dense_grad(chosen, sparsity).split(self._stride, dim=1)
        parts = [piece.backward(grad.contiguous()) for piece, grad in zip(self._pieces, grads, strict=True)]
        return torch.stack(parts).sum(dim=0)

    def sparse_backward(self, tokens: Tensor, grad: Tensor) -> Tensor:
        """From the gradient at some tokens' logits."""
        return embedding_bag(tokens, self._weight, mode="sum", per_sample_weights=grad.to(self._weight.dtype))


class Ending:
    """What a model of unknown architecture does to its head's output. It does the same to each logit by itself.

    Most only scale it, by 1 or by another factor, which a probe shows. For the others, autograd finds each slope.
    """

    _is_probed, _scale = False, 0.0  # the scale stays 0 if it does more

    def logits(self, through: Through, head: Head) -> tuple[Tensor, Tensor, Tensor | None]:
        """The head's input, the model's logits, and their slopes at the head's output."""

        def probe(x: Tensor) -> Tensor:
            return torch.linspace(-1000, 1000, head.vocabulary, device=x.device)[None]

        if not self._is_probed:
            normed, found = through(probe)
            scale, given = float(found[0, 0] / -1000), probe(normed)
            self._is_probed, self._scale = (
                True,
                scale * (found.shape == given.shape and found.float().allclose(scale * given)),
            )
        if scale := self._scale:
            normed, _ = through(probe)
            logits = head.logits(normed.detach())
            if scale == 1:
                return normed, logits, None
            return normed, logits.mul_(scale), logits.new_full((), scale, dtype=torch.float32).expand_as(logits)
        outputs: list[Tensor] = []

        def for_autograd(x: Tensor) -> Tensor:
            outputs.append(head.logits(x).detach().requires_grad_())
            return outputs[0]

        normed, logits = through(for_autograd)
        return normed, logits.detach(), torch.autograd.grad(logits, outputs, logits.new_ones(()).expand_as(logits))[0]
