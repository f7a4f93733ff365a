"""A style vector, its metadata, and mixes of several."""

import json
import logging
import math
import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, field, fields, replace
from functools import reduce
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
import torch

from steering.errors import InputError
from steering.model.edits import ADD
from steering.model.fingerprint import model_fingerprint
from steering.model.names import find_folder, note_folder, shared_name
from steering.vector import Application, LabelledVector
from steering.vector_files import FORMAT, VectorFile, local_file, read_file, write_file

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class HeldOutScores:
    """What a comparison measured on its test prompts, at the recommended strength."""

    judge: str
    prompts: int
    good: float  # these three are shares of good answers
    good_asked: float | None
    good_unsteered: float
    facts_kept: float | None


# The metadata keys that an export may hold. The fields of `Refining` that are not listed hold a user's words, or hashes
# that could confirm a guess at those words, so they are written to no vector's file.
SHARED_FACTS = {
    # Of `StyleVector`:
    "revision",
    "model_fingerprint",
    "model_type",
    "mode",
    "baseline",
    "residual_share",
    "count",
    "count_others",
    "max_loss",
    "pooling",
    "complete",
    "run",
    "stored_rows",
    "strength",
    "strength_from",
    "answer_only",
    "usable",
    "scores",
    # Of `Refining`:
    "started_from",
    "improved",
    "rounds",
    "lessons",
    "reward_judge",
    "held_out_rewards",
    "held_out_strength",
    "fault",
    "teacher_fault",
    "start_digest",
    "teacher",
    "seconds",
    "tokens",
}
SHOWN_CHARACTERS = 200  # of a teacher's faulty answer


@dataclass(frozen=True, kw_only=True)
class Refining:
    """How a refined vector was made."""

    started_from: str  # a method
    improved: bool  # if not, the vector is the one that refining started from
    rounds: int = 0
    request: str = ""  # the words with which one teacher was asked for the style
    lessons: dict[str, int] | None = None  # for each teacher, the number of answers that the vector was fitted to
    reward_judge: str = ""
    held_out_rewards: tuple[float, ...] = ()  # before and after, if a reward chose the answers
    held_out_strength: float = 0.0  # it stays the same when a comparison recommends another strength
    fault: str = ""  # why the refined vector was not kept
    teacher_fault: str = ""  # what the first teacher did wrong, if it did so often
    teacher_answer: str = ""  # an answer that shows the teacher's fault
    seen_prompts: str = field(default="", repr=False)  # the prompts' keys, separated by spaces
    start_digest: str = ""  # this field and those below are set only if a run was refined
    task: str = ""
    teacher: str = ""  # as --teacher names it
    prompts_digest: str = ""  # of the prompts from --prompts
    seconds: float = 0.0
    tokens: int = 0

    @property
    def sources(self) -> str:
        """Return what the vector learned from, in words."""
        authors = {
            "replies": "given as replies",
            "demonstrations": "by the model shown some replies",
            "corpus": f"by the model steered by the {self.started_from} vector",
            "request": "by the model asked for the style",
        }
        lessons = sorted((self.lessons or {}).items())
        counts = [f"{count} {authors.get(name, 'by itself')}" for name, count in lessons]
        return f"answers: {', '.join(counts)}" if counts else "its own answers"

    @property
    def why_not_kept(self) -> str:
        """Return the reason where `improved` is false. Not every stored vector names its fault."""
        return self.fault or "held-out prompts did not favour it"

    @property
    def advice(self) -> str:
        """Return what went wrong and what to try, or nothing if all went well. It may quote a private answer."""
        sentences = []
        if self.fault:
            sentences.append(f"The refined vector is not recommended, because {self.fault}.")
        if self.teacher_fault:
            sentences.append(f"Its teacher, the model as it is brought to show the style, {self.teacher_fault}.")
        if self.teacher_answer:
            sentences.append(f"One answer is {self.teacher_answer[:SHOWN_CHARACTERS]!r}.")
        if sentences:
            sentences.append("Try other words for the style, or give some 40 example replies with their prompts.")
        return " ".join(sentences)


@dataclass(frozen=True, kw_only=True, eq=False)
class StyleVector(LabelledVector):
    """For each layer, the mean over one class's sentences minus the mean over all the others."""

    revision: str | None = None  # the model's commit
    model_fingerprint: str | None = field(default=None, repr=False)
    model_type: str | None = field(default=None, repr=False)  # for a file that names no model, but hints at its kind
    mode: str = ADD  # how the vector is meant to be applied
    # For each layer, the length along the vector of a residual without the style.
    baseline: tuple[float, ...] = field(default=(), repr=False)
    residual_share: float = 0.0  # the vector's length over the residual's
    count: int = 0  # the sentences in the class's mean
    count_others: int = 0
    max_loss: float | None = None
    pooling: str | None = None
    complete: bool | None = None  # whether its run was finished

    run: str | None = field(default=None, repr=False)  # these three tell aggregation whether it may replace the file
    stored_rows: int = field(default=0, repr=False)
    rows_digest: str | None = field(default=None, repr=False)

    recommended_strength: float | None = None
    strength_from: str | None = None  # "refining", until a comparison recommends one
    answer_only: bool = False  # whether the strength was chosen for steering only the answer
    usable: bool = True  # false if no strength was found usable, for it or for a part of it
    scores: HeldOutScores | None = None

    refining: Refining | None = None
    extra: Mapping[str, str] = field(default_factory=dict)  # any other metadata of its file

    def __post_init__(self) -> None:
        """Normalise and check the layers and the vector.

        A vector made by hand may hold an array or lists. For a single layer it may hold a number and a flat vector.
        """
        try:
            layer_array = np.atleast_1d(np.asarray(self.layers))
            layers = tuple(operator.index(layer) for layer in layer_array)
            if isinstance(self.vector, list | tuple):
                vector = torch.stack([torch.as_tensor(row) for row in self.vector])
            else:
                vector = torch.as_tensor(self.vector)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"A style vector needs whole numbers as layers and a tensor as vector: {error}") from None
        vector = torch.atleast_2d(vector).float()
        has_row_per_layer = vector.ndim == 2 and len(vector) == len(layers)
        has_distinct_layers = len(set(layers)) == len(layers)
        if not (layers and has_row_per_layer and has_distinct_layers):
            raise InputError(
                f"A style vector needs distinct layers and a row for each, [layer, hidden]. This one has the layers "
                f"{list(layers)} and the shape {list(vector.shape)}."
            )
        if not math.isfinite(self.strength):
            raise InputError(f"The recommended strength {self.strength} is not a finite number.")
        vars(self).update(layers=layers, vector=vector)  # the dataclass is frozen

    @property
    def strength(self) -> float:
        """The strength that `stylevec compare` or `refine` recommended, or else 1."""
        return 1.0 if self.recommended_strength is None else self.recommended_strength

    @property
    def is_compared(self) -> bool:
        """Whether a comparison has measured this very vector."""
        has_verdict = self.recommended_strength is not None or not self.usable
        return has_verdict and not self.strength_from

    @property
    def metadata(self) -> dict[str, str]:
        """The fields as strings, without those that have their default value."""
        metadata = {**self.extra, **_as_strings(self)}
        if self.refining:
            metadata.update(_as_strings(self.refining))
        return metadata

    @property
    def private_metadata(self) -> dict[str, str]:
        """The metadata that must stay in a run's folder."""
        facts = _as_strings(self.refining) if self.refining else {}
        return {key: value for key, value in facts.items() if key not in SHARED_FACTS}

    def application(
        self, strength: float | Sequence[float] | None, answer_only: bool | None, mode: str | None
    ) -> Application:
        """Return how to apply the vector. Its recommended strength and `answer_only` hold only in its own mode."""
        if mode not in (None, self.mode):
            return super().application(strength, answer_only, mode)
        if strength is None and not self.usable:
            raise InputError(f"The vector {self.label!r} was found to have no usable strength. Give one.")
        if strength is None:
            strength = self.strength
        if answer_only is None:
            answer_only = self.answer_only
        return Application(strength, answer_only, self.mode)

    def zero_points(self) -> torch.Tensor:
        return torch.tensor(self.baseline) if len(self.baseline) == len(self.layers) else super().zero_points()

    def require_fit(self, config: Any, name: str) -> None:
        super().require_fit(config, name)
        model_types = {config.model_type, config.get_text_config().model_type}
        if self.model_type and not self.model and self.model_type not in model_types:
            log.warning(
                "This vector was made for a %s model, and may not steer %s.", self.model_type, name or "this one"
            )

    def on_layers(self, layers: Sequence[int]) -> "StyleVector":
        """Return the vector with only these of its layers, and without what was measured of the whole vector."""
        missing = sorted(set(layers) - set(self.layers))
        if missing:
            raise InputError(f"The vector {self.label!r} has no layer {missing[0]}. It has {list(self.layers)}.")
        rows = [self.layers.index(layer) for layer in layers]
        baseline = tuple(self.baseline[row] for row in rows) if self.baseline else ()
        part = self._derived(self.label, tuple(layers), self.vector[rows])
        return replace(part, method=self.method, baseline=baseline, usable=True)

    def with_metadata(self, metadata: Mapping[str, str]) -> Self:
        """Return the same vector with this metadata in place of all that it has."""
        unread = dict(metadata)
        refining = None
        if "started_from" in unread and "improved" in unread:
            refining = Refining(**_pop_fields(Refining, unread))
        style_fields = _pop_fields(StyleVector, unread)
        base_fields = {spec.name: getattr(self, spec.name) for spec in fields(LabelledVector)}
        return type(self)(**base_fields, **style_fields, refining=refining, extra=unread)

    def __mul__(self, factor: float) -> "StyleVector":
        """Scale the vector. The factor is a strength, and so takes the place of the recommended one."""
        self.require_added()
        scaled = self._derived(f"{factor:g} * {_grouped(self.label)}", self.layers, factor * self.vector)
        return replace(scaled, usable=True)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "StyleVector":
        return self * (1 / divisor)

    def __neg__(self) -> "StyleVector":
        self.require_added()
        return self._derived(f"-{_grouped(self.label)}", self.layers, -self._default_strength * self.vector)

    @property
    def _default_strength(self) -> float:
        return self.strength if self.usable else 1.0

    def require_added(self) -> None:
        if self.mode != ADD:
            raise InputError(
                f"The direction {self.label!r} is meant to be taken out of the residual, and a sum, a multiple or an "
                "export would add it. Use it alone, in `generate`, `chat` or `StyleVector.apply`."
            )

    def __add__(self, other: "StyleVector") -> "StyleVector":
        return self._plus(other, 1) if isinstance(other, StyleVector) else NotImplemented

    def __sub__(self, other: "StyleVector") -> "StyleVector":
        return self._plus(other, -1) if isinstance(other, StyleVector) else NotImplemented

    def _plus(self, other: "StyleVector", sign: int) -> "StyleVector":
        """Add or subtract two vectors, each at its recommended strength. A layer that one lacks is zero in it."""
        self.require_added()
        other.require_added()
        self._require_same_model(other)

        layers = tuple(sorted({*self.layers, *other.layers}))
        vector = torch.zeros(len(layers), self.vector.shape[1])
        for part, factor in ((self, 1), (other, sign)):
            rows = [layers.index(layer) for layer in part.layers]
            vector[rows] += factor * part._default_strength * part.vector.cpu()

        label = f"{self.label} + {other.label}" if sign > 0 else f"{self.label} - {_grouped(other.label)}"
        part_with_model = self if self.model else other
        model_types = {self.model_type, other.model_type} - {None}
        return replace(
            part_with_model._derived(label, layers, vector),
            model_type=model_types.pop() if len(model_types) == 1 else None,
            usable=self.usable and other.usable,
            answer_only=self.answer_only or other.answer_only,
        )

    def _require_same_model(self, other: "StyleVector") -> None:
        if self.model_fingerprint and other.model_fingerprint:
            models = {self.model_fingerprint, other.model_fingerprint}
        else:
            models = {self.model, other.model} - {""}  # another tool's file names no model
        width = self.vector.shape[1]
        other_width = other.vector.shape[1]
        if width != other_width or len(models) > 1:
            raise InputError(
                f"Cannot combine a vector for {self.model} (width {width}) with one for {other.model} (width "
                f"{other_width}). Make both with one model."
            )

    def _derived(self, label: str, layers: tuple[int, ...], vector: torch.Tensor) -> "StyleVector":
        """Return a new vector for the same model, without counts or a recommended strength, which would be false."""
        names = ("model", "revision", "model_fingerprint", "model_type", "mode", "usable", "answer_only")
        kept = {name: getattr(self, name) for name in names}
        return StyleVector(label=label, method="combined", layers=layers, vector=vector, **kept)

    def stored(self) -> VectorFile:
        """Return the content of the vector's file. Files get shared, so it has no private metadata or local path."""
        private = self.private_metadata
        return self._with_header({key: value for key, value in self.metadata.items() if key not in private})

    def exported(self, *, with_request: bool = False) -> VectorFile:
        """Return the content of an export, which has only the metadata that is known to be harmless."""
        shared = SHARED_FACTS | {"request"} if with_request else SHARED_FACTS
        return self._with_header({key: value for key, value in self.metadata.items() if key in shared})

    def _with_header(self, facts: dict[str, str]) -> VectorFile:
        header = {"format": str(FORMAT), "model": shared_name(self.model), "method": self.method}
        if header["model"] != self.model:
            header["model_key"] = note_folder(self.model)
            fingerprint = self.model_fingerprint or model_fingerprint(self.model)
            if fingerprint:
                header["model_fingerprint"] = fingerprint
        rows = self.vector.detach().to("cpu", torch.float32)
        return VectorFile(self.layers, rows, facts | header | {"label": str(self.label)})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file at `path`, whole or not at all. The label is stored as text."""
        write_file(Path(path).expanduser(), self.stored())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read the file at `path`, or on the hub at hf:OWNER/NAME/FILE.

        It may be a GGUF control vector, or another tool's safetensors with `layer.N` keys. Those name no model, and get
        the file's name as their label.
        """
        file = local_file(path)
        layers, vector, header = read_file(file)
        header.pop("format", None)
        model = header.pop("model", "")
        method = header.pop("method", file.stem)
        label = header.pop("label", file.stem)
        folder = find_folder(model, header.get("model_key", ""), file)
        if folder != model:
            model = folder
            header.pop("model_key", None)
        try:
            style = cls(model=model, method=method, label=label, layers=layers, vector=vector)
            return style.with_metadata(header)
        except ValueError as error:
            raise InputError(f"{path} is damaged. {error}") from error


@dataclass(frozen=True)
class Mix:
    """Style vectors with a strength for each."""

    styles: Sequence[StyleVector]
    strengths: Sequence[float]
    shares_requests: bool = False  # whether an export may say what the model was asked

    @property
    def parts(self) -> list[tuple[StyleVector, float]]:
        return list(zip(self.styles, self.strengths, strict=True))

    @property
    def combined(self) -> StyleVector:
        """The sum of the scaled vectors, to be used at strength 1."""
        scaled = (strength * style for style, strength in self.parts)
        return replace(reduce(operator.add, scaled), usable=True)


def residual_share(style: StyleVector, residual_rms: Sequence[float]) -> float:
    """Return the vector's length over the residual's, averaged over the layers, given the residual's RMS at each."""
    vector_rms = style.vector.square().mean(dim=-1).sqrt()
    shares = vector_rms / torch.tensor(residual_rms)
    return round(float(shares.mean()), 4)


def _grouped(label: object) -> str:
    """Return the label, in brackets if it is a sum or a difference."""
    return f"({label})" if " + " in str(label) or " - " in str(label) else str(label)


def _metadata_fields(kind: type) -> dict[str, Field[Any]]:
    """Return the dataclass fields that are stored as metadata, by their keys there."""
    excluded = {"refining", "extra", *(spec.name for spec in fields(LabelledVector))}
    return {spec.name.removeprefix("recommended_"): spec for spec in fields(kind) if spec.name not in excluded}


def _as_strings(owner: StyleVector | Refining) -> dict[str, str]:
    """Return the fields that differ from their default. safetensors holds only strings, so other types become JSON."""
    strings = {}
    for key, spec in _metadata_fields(type(owner)).items():
        value = getattr(owner, spec.name)
        if value != spec.default:
            strings[key] = value if isinstance(value, str) else json.dumps(value, default=vars)
    return strings


def _pop_fields(kind: type, metadata: dict[str, str]) -> dict[str, Any]:
    """Remove the fields of a dataclass from `metadata` and return their values. This reverses `_as_strings`."""
    values = {}
    for key, spec in _metadata_fields(kind).items():
        text = metadata.pop(key, None)
        if text is None:
            continue
        if spec.type in (str, str | None):
            values[spec.name] = text
            continue
        try:
            values[spec.name] = msgspec.convert(json.loads(text), spec.type)
        except ValueError:
            raise InputError(f"Its {key} is {text!r}, which is no value that it can have.") from None
    return values
