"""Settings that suit a model's own kernels to short rows on a CPU. They change no result beyond rounding."""

import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch.nn.attention import SDPBackend, sdpa_kernel

from steering.model.architecture import find_blocks
from steering.model.scope import replacing

SHORT = 64  # positions
DELTA_RULE = re.compile(r"chunk_\w*delta")  # by name, since transformers' wrapper hides the function's signature


class ShortRows:
    """Recurrent layers, such as Qwen3.5's and Mamba 2's, pad each row to a `chunk_size` of 64 or more.

    That is an attribute of the layer, or a default argument of the delta rule's function.
    """

    def __init__(self, model: Any) -> None:
        modules = list(find_blocks(model).modules())
        self._layers: list[Any] = [own for own in modules if isinstance(getattr(own, "chunk_size", None), int)]
        sources = {type(own).__module__ for own in modules if type(own).__module__.startswith("transformers.models.")}
        self._functions = [
            (sys.modules[source], name, function)
            for source in sources
            for name, function in vars(sys.modules[source]).items()
            if DELTA_RULE.search(name)
        ]

    @contextmanager
    def of(self, positions: int) -> Iterator[None]:
        """For a forward pass. A row is still one chunk."""
        with ExitStack() as changes:
            changes.enter_context(sdpa_kernel(SDPBackend.MATH))  # the fused backward pass is several times slower
            for layer in (own for own in self._layers if own.chunk_size > positions):
                changes.enter_context(replacing(layer, "chunk_size", positions))
            for source, name, function in self._functions:
                changes.enter_context(replacing(source, name, partial(function, chunk_size=positions)))
            yield
