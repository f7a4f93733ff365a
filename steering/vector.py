"""What sentence vectors, activations and style vectors have in common."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from steering.errors import InputError
from steering.model import architecture
from steering.model.hooks import adding

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True, eq=False)
class LabelledVector:
    """One vector for each of some layers of a model, with the class and the method that it comes from."""

    label: str
    method: str
    model: str
    layers: tuple[int, ...]
    vector: Tensor = field(repr=False)  # fp32 [layer, hidden]

    def apply(
        self, model: Any, strength: float | Sequence[float] = 1.0, *, answer_only: bool = False
    ) -> AbstractContextManager[None]:
        """Steer a model inside a `with` block.

        Args:
            model: A transformers model, such as `lm.model`.
            strength: The vector's factor, or a list with one for each row of the batch.
            answer_only: Steer only the answer: the last prompt token and the generated tokens.
        """
        self.require_fit(model.config, model.name_or_path)
        if model.name_or_path and model.name_or_path != self.model:
            log.warning("This vector was made for %s, and may not steer %s.", self.model, model.name_or_path)
        strengths = torch.as_tensor(strength, dtype=torch.float32, device="cpu")
        vectors = (strengths[..., None, None] * self.vector).to(architecture.input_device(model))
        return adding(model, self.layers, vectors, answer_only=answer_only)

    def require_fit(self, config: Any, name: str) -> None:
        width, depth = architecture.width(config), architecture.depth(config)
        if self.vector.shape[-1] != width or max(self.layers) >= depth:
            raise InputError(
                f"This vector is for {self.model} (width {self.vector.shape[-1]}, up to layer {max(self.layers)}) and "
                f"does not fit {name or 'this model'} (width {width}, layers 0 to {depth - 1}). Use the model that it "
                "was made for, or make a vector for this one."
            )
