"""RMS normalisation and its gradient. The norm's weights are folded into the product that follows it."""

import torch
from torch import Tensor


def normalise(x: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Returns the result and each token's scale, [token, 1]."""
    scale = torch.linalg.vector_norm(x, dim=1, keepdim=True).square_().div_(x.shape[1]).add_(epsilon).rsqrt_()
    return x * scale, scale


def normalise_backward(grad: Tensor, normed: Tensor, scale: Tensor) -> Tensor:
    """From the gradient at the result to that at the input. Overwrites `grad`."""
    along = (grad * normed).mean(dim=1, keepdim=True)
    return grad.addcmul_(normed, along, value=-1).mul_(scale)
