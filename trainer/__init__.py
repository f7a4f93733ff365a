"""Sentences in, sentence vectors out.

The method is in `recipes` (the settings), `objective` (the loss) and `update` (the step, and when to stop).
`engine` only makes it fast. `refining` distils the model's best answers in a style into a better vector.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer.api import train
    from trainer.engine import SentenceVector
    from trainer.refining.api import refine

__all__ = ["SentenceVector", "refine", "train"]

_MODULES = {"SentenceVector": "engine", "refine": "refining.api", "train": "api"}


def __getattr__(name: str) -> Any:
    # Names load on first use, so that settings and `status` can read the recipes and not wait for torch.
    if name not in _MODULES:
        raise AttributeError(f"module 'trainer' has no attribute {name!r}")
    return getattr(import_module(f"trainer.{_MODULES[name]}"), name)
