"""A frozen language model and the vectors that steer it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from steering.activations import record
    from steering.errors import InputError
    from steering.generation import generate
    from steering.means import style_vectors
    from steering.model.language_model import LanguageModel
    from steering.model.loading import load
    from steering.scoring import TextScore, score
    from steering.style import StyleVector

__all__ = [
    "InputError",
    "LanguageModel",
    "StyleVector",
    "TextScore",
    "generate",
    "load",
    "record",
    "score",
    "style_vectors",
]

_MODULES = {
    "InputError": "errors",
    "LanguageModel": "model.language_model",
    "StyleVector": "style",
    "TextScore": "scoring",
    "generate": "generation",
    "load": "model.loading",
    "record": "activations",
    "score": "scoring",
    "style_vectors": "means",
}


def __getattr__(name: str) -> Any:
    # Names load on first use, so that commands with no model can share `InputError` and not wait for torch.
    if name not in _MODULES:
        raise AttributeError(f"module 'steering' has no attribute {name!r}")
    return getattr(import_module(f"steering.{_MODULES[name]}"), name)
