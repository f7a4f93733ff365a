"""A style vector and its file."""

import json
import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.torch
import torch

from steering.errors import InputError
from steering.files import atomic_write
from steering.vector import LabelledVector

FORMAT = 1


@dataclass(frozen=True, kw_only=True, eq=False)
class StyleVector(LabelledVector):
    """For each layer, the mean over one class's sentences minus the mean over all the others."""

    metadata: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """One made by hand may have an array or lists, and for a single layer a number and a flat vector."""
        try:
            layers = tuple(map(operator.index, np.atleast_1d(np.asarray(self.layers))))
            is_rows = isinstance(self.vector, list | tuple)
            vector = torch.stack(list(map(torch.as_tensor, self.vector))) if is_rows else torch.as_tensor(self.vector)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"A style vector needs whole numbers as layers and a tensor as vector: {error}") from None
        vector = torch.atleast_2d(vector).float()
        if vector.ndim != 2 or not 0 < len(vector) == len(layers) == len(set(layers)):
            raise InputError(
                f"A style vector needs distinct layers and a row for each, [layer, hidden]. This one has the layers "
                f"{list(layers)} and the shape {list(vector.shape)}."
            )
        vars(self).update(layers=layers, vector=vector)

    @property
    def strength(self) -> float:
        """The strength that `stylevec compare` recommended, or else 1."""
        return float(self.metadata.get("strength", 1))

    @property
    def answer_only(self) -> bool:
        """Whether that strength was chosen for steering only the answer."""
        return self.metadata.get("answer_only") == "true"

    @property
    def usable(self) -> bool:
        """False if `stylevec compare` found no usable strength."""
        return self.metadata.get("usable") != "false"

    def __mul__(self, factor: float) -> Self:
        return self._derived(f"{factor:g} * {_grouped(self.label)}", self.layers, factor * self.vector)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> Self:
        return self * (1 / divisor)

    def __neg__(self) -> Self:
        return self._derived(f"-{_grouped(self.label)}", self.layers, -self.vector)

    def __add__(self, other: "StyleVector") -> Self:
        return self._plus(other, 1) if isinstance(other, StyleVector) else NotImplemented

    def __sub__(self, other: "StyleVector") -> Self:
        return self._plus(other, -1) if isinstance(other, StyleVector) else NotImplemented

    def _plus(self, other: "StyleVector", sign: int) -> Self:
        """A layer that only one of the two has counts as zero in the other."""
        width, other_width = self.vector.shape[1], other.vector.shape[1]
        if width != other_width or len({self.model, other.model} - {""}) > 1:  # another tool's file names no model
            raise InputError(
                f"Cannot combine a vector for {self.model} (width {width}) with one for {other.model} (width "
                f"{other_width}). Make both with one model."
            )
        layers = tuple(sorted({*self.layers, *other.layers}))
        vector = torch.zeros(len(layers), width)
        for part, factor in ((self, 1), (other, sign)):
            vector[[layers.index(layer) for layer in part.layers]] += factor * part.vector.cpu()
        label = f"{self.label} + {other.label}" if sign > 0 else f"{self.label} - {_grouped(other.label)}"
        named = self if self.model else replace(self, model=other.model, metadata=other.metadata)
        return named._derived(label, layers, vector)

    def _derived(self, label: str, layers: tuple[int, ...], vector: torch.Tensor) -> Self:
        """Counts and a recommended strength would be false of the new vector, so they stay behind."""
        metadata = as_metadata(revision=self.metadata.get("revision"))
        return replace(self, label=label, method="combined", layers=layers, vector=vector, metadata=metadata)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file at `path`, whole or not at all. The label is stored as text."""
        rows = self.vector.detach().to("cpu", torch.float32)
        tensors = {f"layer.{layer}": row.clone() for layer, row in zip(self.layers, rows, strict=True)}
        own = {"format": str(FORMAT), "model": self.model, "method": self.method, "label": str(self.label)}
        with atomic_write(Path(path).expanduser()) as file:
            file.write(safetensors.torch.save(tensors, as_metadata(**{**self.metadata, **own})))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read the file at `path`, which `save` or a run wrote."""
        path = Path(path).expanduser()
        cure = "Name a file from a run's styles folder, such as RUN/styles/trained/LABEL.safetensors."
        if not path.is_file():
            raise InputError(f"There is no file {path}. {cure}")
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = dict(file.metadata() or {})
                version = int(metadata.pop("format"))
                if version <= FORMAT:
                    names = {key: metadata.pop(key) for key in ("model", "method", "label")}
                    float(metadata.get("strength", 1))  # refused here, where the file has a name
                    layers = tuple(sorted(int(key.removeprefix("layer.")) for key in file.keys()))  # noqa: SIM118
                    vector = torch.stack([file.get_tensor(f"layer.{layer}") for layer in layers]).float()
        except (safetensors.SafetensorError, KeyError, ValueError, RuntimeError) as error:
            raise InputError(f"{path} is not a style vector, or is damaged. {cure}") from error
        if version > FORMAT:
            raise InputError(f"{path} has format {version}, and this stylevec reads up to {FORMAT}. Upgrade stylevec.")
        return cls(**names, layers=layers, vector=vector, metadata=metadata)


def is_compared(style: StyleVector) -> bool:
    return ("strength" in style.metadata or not style.usable) and "strength_from" not in style.metadata


def recommending(style: StyleVector, strength: float | None, *, answer_only: bool) -> StyleVector:
    """A copy with a comparison's finding in place of any earlier one. None stands for no usable strength."""
    earlier = ("strength", "strength_from", "answer_only", "usable")
    others = {key: text for key, text in style.metadata.items() if key not in earlier}
    found = as_metadata(strength=strength, answer_only=answer_only or None) if strength else {"usable": "false"}
    return replace(style, metadata={**others, **found})


def residual_share(style: StyleVector, residual_rms: Sequence[float]) -> float:
    """The vector's length over the residual's, averaged over the layers, from the residual's RMS at each."""
    return round(float((style.vector.square().mean(dim=-1).sqrt() / torch.tensor(residual_rms)).mean()), 4)


def _grouped(label: object) -> str:
    return f"({label})" if " + " in str(label) or " - " in str(label) else str(label)


def as_metadata(**values: object) -> dict[str, str]:
    """safetensors holds only strings, so anything else is written as JSON. None is left out."""
    return {key: v if isinstance(v, str) else json.dumps(v) for key, v in values.items() if v is not None}
