"""The Llama family on a CPU, with forward and backward passes written out by hand.

A small model on a CPU spends about half its time outside the matrix products, or on products that are not needed.
Here rows are packed with no padding, weights are laid out once for the fastest product, and the backward pass runs
only for the rows that go on. The numbers are the model's own, up to rounding.
"""

from steering.passes.packed.model import PackedModel

__all__ = ["PackedModel"]
