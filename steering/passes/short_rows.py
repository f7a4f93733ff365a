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
    """Shrinks the chunks of recurrent layers to the length of the rows.

    Recurrent layers, such as Qwen3.5's and Mamba 2's, pad each row to a `chunk_size` of 64 or more. That is an
    attribute of the layer, or a default argument of the delta rule's function.
    """

    def __init__(self, model: Any) -> None:
        layers: list[Any] = list(find_blocks(model).modules())
        self._chunked_layers = [layer for layer in layers if isinstance(getattr(layer, "chunk_size", None), int)]

        self._delta_rules = []
        for module_name in {type(layer).__module__ for layer in layers}:
            if not module_name.startswith("transformers.models."):
                continue
            module = sys.modules[module_name]
            for name, function in vars(module).items():
                if DELTA_RULE.search(name):
                    self._delta_rules.append((module, name, function))

    @contextmanager
    def kernels_for(self, positions: int) -> Iterator[None]:
        """Set the kernels up for a forward pass over rows of this length. A row is still one chunk."""
        with ExitStack() as changes:
            changes.enter_context(sdpa_kernel(SDPBackend.MATH))  # the fused backward pass is several times slower
            for layer in self._chunked_layers:
                if layer.chunk_size > positions:
                    changes.enter_context(replacing(layer, "chunk_size", positions))
            for module, name, function in self._delta_rules:
                changes.enter_context(replacing(module, name, partial(function, chunk_size=positions)))
            yield
