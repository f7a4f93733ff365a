"""A real allocation failure, on demand."""

from contextlib import contextmanager

import torch

from steering.model.architecture import find_blocks


@contextmanager
def short_of_memory(lm, rows, after_calls=0):
    """After some calls, a batch of more than `rows` makes a middle block ask for more memory than any machine has."""
    calls = 0

    def grab(_block, args):
        nonlocal calls
        calls += 1
        if calls > after_calls and len(args[0]) > rows:
            torch.empty(1 << 60, dtype=torch.uint8, device=args[0].device)

    with find_blocks(lm.model)[4].register_forward_pre_hook(grab):
        yield
