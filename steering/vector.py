"""What sentence vectors, activations and style vectors have in common."""

import hashlib
import logging
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steering.errors import InputError
from steering.model import architecture
from steering.model.dtype_names import dtype_name
from steering.model.edits import ADD, CAP, MODES, removal
from steering.model.hooks import adding

log = logging.getLogger(__name__)


class Application(NamedTuple):
    strength: float | Sequence[float]
    answer_only: bool
    mode: str


@dataclass(frozen=True, kw_only=True, eq=False)
class LabelledVector:
    """One vector for each of some layers of a model, with the class and the method that it comes from."""

    label: str
    method: str
    model: str
    layers: tuple[int, ...]
    vector: Tensor = field(repr=False)  # fp32 [layer, hidden]

    def apply(
        self,
        model: Any,
        strength: float | Sequence[float] | None = None,
        *,
        answer_only: bool | None = None,
        mode: str | None = None,
        threshold: float = 0.0,
    ) -> AbstractContextManager[None]:
        """Steer a model inside a `with` block, and in the threads and tasks that the block starts.

        Compiled code runs eagerly meanwhile. A way of generating that cannot be steered rightly raises `InputError`.

        Args:
            model: A transformers model, such as `lm.model`.
            strength: The vector's factor, or a list with one for each row of the batch. By default it is the
                recommended one, or 1. In the other modes it is the share that is taken out, by default all.
            answer_only: Steer only the answer: the last prompt token and the generated tokens. By default, as when
                the strength was recommended.
            mode: "add" adds the vector. "ablate" takes its direction out of the residual, and "cap" takes out only
                what passes the threshold. By default the vector is added, unless its file says otherwise.
            threshold: For "cap", on the scale of `steering.score`.
        """
        model = architecture.unwrapped(model)
        self.require_fit(model.config, model.name_or_path)
        if model.name_or_path and self.model and model.name_or_path != self.model:
            log.warning("This vector was made for %s, and may not steer %s.", self.model, model.name_or_path)
        application = self.application(strength, answer_only, mode)
        edits = self.edits(application.strength, application.mode, threshold, model.dtype)
        placement = f"{self.layers} {application.answer_only}".encode()
        signature = hashlib.sha256(placement + edits.detach().numpy().tobytes())
        edits = edits.to(architecture.input_device(model))
        return adding(model, self.layers, edits, answer_only=application.answer_only, signature=signature.hexdigest())

    def application(
        self, strength: float | Sequence[float] | None, answer_only: bool | None, mode: str | None
    ) -> Application:
        """Return how to apply the vector, with defaults for what the caller has left out."""
        return Application(1.0 if strength is None else strength, bool(answer_only), mode or ADD)

    def zero_points(self) -> Tensor:
        """Return, for each layer, the residual's length along the vector at which the score is 0."""
        return torch.zeros(len(self.layers))

    def edits(
        self, strength: float | Sequence[float], mode: str, threshold: float = 0.0, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """Return the edit of each layer, in the form that `steering.model.edits` applies."""
        if mode not in MODES:
            raise InputError(f"There is no mode {mode!r}. Choose from: {', '.join(MODES)}.")
        if threshold and mode != CAP:
            raise InputError("A threshold is for the mode `cap`. Choose that, or leave the threshold out.")
        scaled = self.scaled(strength, dtype)
        if mode == ADD:
            return scaled
        strengths = torch.as_tensor(strength, dtype=torch.float32)
        directions = self.scaled(1)
        if (strengths < 0).any() or not math.isfinite(threshold):
            raise InputError(f"To {mode} a style, give a strength of 0 or more, and a finite threshold.")
        if mode == CAP:
            thresholds = self.zero_points() + threshold * directions.norm(dim=-1)
            return removal(directions, strengths, thresholds)
        return removal(directions, strengths)

    def scaled(self, strength: float | Sequence[float], dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the vector times the strength, in fp32 on the CPU. It is checked to be finite in `dtype`."""
        try:
            strengths = torch.as_tensor(strength, dtype=torch.float32, device="cpu")
        except (TypeError, ValueError, RuntimeError):
            strengths = torch.empty(0)
        if strengths.ndim > 1 or not strengths.numel() or not strengths.isfinite().all():
            raise InputError(f"The strength {strength!r} is not a finite number, or a list with one for each row.")
        if not self.vector.isfinite().all():
            raise InputError(f"The vector {self.label!r} holds NaN or infinity. Make it again, or lower its strength.")
        vectors = strengths[..., None, None] * self.vector.to("cpu", torch.float32)
        if not vectors.to(dtype).isfinite().all():
            raise InputError(f"At this strength the vector overflows {dtype_name(dtype)}. Lower the strength.")
        return vectors

    def require_fit(self, config: Any, name: str) -> None:
        width = architecture.width(config)
        depth = architecture.depth(config)
        has_layers = all(-depth <= layer < depth for layer in self.layers)
        if self.vector.shape[-1] != width or not has_layers:
            raise InputError(
                f"This vector is for {self.model or 'a model'} (width {self.vector.shape[-1]}, up to layer "
                f"{max(self.layers)}) and does not fit {name or 'this model'} (width {width}, layers 0 to "
                f"{depth - 1}). Use the model that it was made for, or make a vector for this one."
            )
