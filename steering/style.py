"""A style vector, its facts, and mixes of several."""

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
from steering.vector_files import FORMAT, IDENTITY, VectorFile, local_file, read_file, write_file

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


# The facts that an export may hold. Those of refining that are not here have a user's words, or hashes by which a guess
# at those could be confirmed, and no vector's file gets them.
SHARED_FACTS = {
    *("revision", "model_fingerprint", "model_type", "residual_share", "count", "count_others", "max_loss", "pooling"),
    *("complete", "run", "stored_rows", "strength", "strength_from", "answer_only", "usable", "scores", "mode"),
    *("baseline", "started_from", "improved", "rounds", "lessons", "reward_judge", "held_out_rewards", "fault"),
    *("held_out_strength", "teacher_fault", "start_digest", "teacher", "seconds", "tokens"),
}
SHOWN_CHARACTERS = 200  # of a teacher's faulty answer


@dataclass(frozen=True, kw_only=True)
class Refining:
    """How a refined vector was made."""

    started_from: str  # a method
    improved: bool  # if not, the vector is the one that refining started from
    rounds: int = 0
    request: str = ""  # the words with which one teacher was asked for the style
    lessons: dict[str, int] | None = None  # by teacher, the answers that the vector was fitted to
    reward_judge: str = ""
    held_out_rewards: tuple[float, ...] = ()  # before and after, if a reward chose the answers
    held_out_strength: float = 0.0  # which stays when a comparison recommends another
    fault: str = ""  # why the refined vector was not kept
    teacher_fault: str = ""  # what the first teacher did wrong, if it did so often
    teacher_answer: str = ""  # one that shows it
    seen_prompts: str = field(default="", repr=False)  # their keys, with spaces between
    start_digest: str = ""  # this and the rest are set where a run was refined
    task: str = ""
    teacher: str = ""  # as --teacher names it
    prompts_digest: str = ""  # of those that --prompts gave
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
    model_type: str | None = field(default=None, repr=False)  # where the file names no model, but hints at its kind
    mode: str = ADD  # how it is meant to be used
    baseline: tuple[float, ...] = field(
        default=(), repr=False
    )  # for each layer, the residual along it without the style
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
        if not math.isfinite(self.strength):
            raise InputError(f"The recommended strength {self.strength} is not a finite number.")
        vars(self).update(layers=layers, vector=vector)

    @property
    def strength(self) -> float:
        """The strength that `stylevec compare` or `refine` recommended, or else 1."""
        return 1.0 if self.recommended_strength is None else self.recommended_strength

    @property
    def is_compared(self) -> bool:
        """Whether a comparison has measured this very vector."""
        return (self.recommended_strength is not None or not self.usable) and not self.strength_from

    @property
    def metadata(self) -> dict[str, str]:
        """The facts as strings, without those that have their default."""
        return {**self.extra, **_as_strings(self), **(_as_strings(self.refining) if self.refining else {})}

    @property
    def private_metadata(self) -> dict[str, str]:
        """The facts that stay in a run's folder."""
        facts = _as_strings(self.refining) if self.refining else {}
        return {key: value for key, value in facts.items() if key not in SHARED_FACTS}

    def use(self, strength: float | Sequence[float] | None, answer_only: bool | None, mode: str | None) -> Application:
        """The recommendations are for the vector's own mode."""
        if mode not in (None, self.mode):
            return super().use(strength, answer_only, mode)
        if strength is None and not self.usable:
            raise InputError(f"The vector {self.label!r} was found to have no usable strength. Give one.")
        answer_only = self.answer_only if answer_only is None else answer_only
        return Application(self.strength if strength is None else strength, answer_only, self.mode)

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
        """Return the vector with only these of its layers. What was measured of the whole stays behind."""
        if missing := sorted(set(layers) - set(self.layers)):
            raise InputError(f"The vector {self.label!r} has no layer {missing[0]}. It has {list(self.layers)}.")
        places = [self.layers.index(layer) for layer in layers]
        baseline = tuple(self.baseline[place] for place in places) if self.baseline else ()
        part = self._derived(self.label, tuple(layers), self.vector[places])
        return replace(part, method=self.method, baseline=baseline, usable=True)

    def with_metadata(self, metadata: Mapping[str, str]) -> Self:
        """The same vector with the facts in `metadata`, and no others."""
        left = dict(metadata)
        refining = Refining(**_popped(Refining, left)) if {"started_from", "improved"} <= left.keys() else None
        identity = {own.name: getattr(self, own.name) for own in fields(LabelledVector)}
        return type(self)(**identity, **_popped(StyleVector, left), refining=refining, extra=left)

    def __mul__(self, factor: float) -> "StyleVector":
        """The factor is a strength, and so takes the place of the recommended one."""
        self.require_added()
        scaled = self._derived(f"{factor:g} * {_grouped(self.label)}", self.layers, factor * self.vector)
        return replace(scaled, usable=True)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "StyleVector":
        return self * (1 / divisor)

    def __neg__(self) -> "StyleVector":
        self.require_added()
        return self._derived(f"-{_grouped(self.label)}", self.layers, -self._usual_factor * self.vector)

    @property
    def _usual_factor(self) -> float:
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
        """Each counts at its recommended strength. A layer that only one of the two has is zero in the other."""
        self.require_added()
        other.require_added()
        width, other_width = self.vector.shape[1], other.vector.shape[1]
        fingerprints = self.model_fingerprint, other.model_fingerprint
        models = set(fingerprints if all(fingerprints) else (self.model, other.model))
        if width != other_width or len(models - {""}) > 1:  # another tool's file names no model
            raise InputError(
                f"Cannot combine a vector for {self.model} (width {width}) with one for {other.model} (width "
                f"{other_width}). Make both with one model."
            )
        layers = tuple(sorted({*self.layers, *other.layers}))
        vector = torch.zeros(len(layers), width)
        for part, factor in ((self, 1), (other, sign)):
            vector[[layers.index(layer) for layer in part.layers]] += factor * part._usual_factor * part.vector.cpu()
        label = f"{self.label} + {other.label}" if sign > 0 else f"{self.label} - {_grouped(other.label)}"
        named = self if self.model else other
        model_types = {self.model_type, other.model_type} - {None}
        return replace(
            named._derived(label, layers, vector),
            model_type=model_types.pop() if len(model_types) == 1 else None,
            usable=self.usable and other.usable,
            answer_only=self.answer_only or other.answer_only,
        )

    def _derived(self, label: str, layers: tuple[int, ...], vector: torch.Tensor) -> "StyleVector":
        """Counts and a recommended strength would be false of the new vector, so they stay behind."""
        names = ("model", "revision", "model_fingerprint", "model_type", "mode", "usable", "answer_only")
        kept = {name: getattr(self, name) for name in names}
        return StyleVector(label=label, method="combined", layers=layers, vector=vector, **kept)

    def stored(self) -> VectorFile:
        """As its own file holds it. That may be shared, so it has no private fact and no local model's path."""
        return self._with_header(
            {key: value for key, value in self.metadata.items() if key not in self.private_metadata}
        )

    def exported(self, *, with_request: bool = False) -> VectorFile:
        """As an export holds it, which has no fact that is not known to be harmless."""
        shared = SHARED_FACTS | {"request"} if with_request else SHARED_FACTS
        return self._with_header({key: value for key, value in self.metadata.items() if key in shared})

    def _with_header(self, facts: dict[str, str]) -> VectorFile:
        header = {"format": str(FORMAT), "model": shared_name(self.model), "method": self.method}
        if header["model"] != self.model:
            header["model_key"] = note_folder(self.model)
            if fingerprint := self.model_fingerprint or model_fingerprint(self.model):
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
        layers, vector, header = read_file(file := local_file(path))
        header.pop("format", None)
        names: dict[str, Any] = {key: header.pop(key, "" if key == "model" else file.stem) for key in IDENTITY}
        if (found := find_folder(names["model"], header.get("model_key", ""), file)) != names["model"]:
            names["model"] = found
            header.pop("model_key", None)
        try:
            return cls(**names, layers=layers, vector=vector).with_metadata(header)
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
    def whole(self) -> StyleVector:
        """Their sum, to be used at strength 1."""
        return replace(reduce(operator.add, (strength * style for style, strength in self.parts)), usable=True)


def residual_share(style: StyleVector, residual_rms: Sequence[float]) -> float:
    """The vector's length over the residual's, averaged over the layers, from the residual's RMS at each."""
    return round(float((style.vector.square().mean(dim=-1).sqrt() / torch.tensor(residual_rms)).mean()), 4)


def _grouped(label: object) -> str:
    return f"({label})" if " + " in str(label) or " - " in str(label) else str(label)


def _facts(kind: type) -> dict[str, Field[Any]]:
    """The fields that are stored as metadata, by their keys there."""
    others = {"refining", "extra", *(own.name for own in fields(LabelledVector))}
    return {own.name.removeprefix("recommended_"): own for own in fields(kind) if own.name not in others}


def _as_strings(owner: StyleVector | Refining) -> dict[str, str]:
    """safetensors holds only strings, so anything else is written as JSON."""
    values = {
        key: value for key, own in _facts(type(owner)).items() if (value := getattr(owner, own.name)) != own.default
    }
    return {key: value if isinstance(value, str) else json.dumps(value, default=vars) for key, value in values.items()}


def _popped(kind: type, metadata: dict[str, str]) -> dict[str, Any]:
    """The reverse of `_as_strings`."""
    values = {}
    for key, own in _facts(kind).items():
        if (text := metadata.pop(key, None)) is not None:
            try:
                values[own.name] = (
                    text if own.type in (str, str | None) else msgspec.convert(json.loads(text), own.type)
                )
            except ValueError:
                raise InputError(f"Its {key} is {text!r}, which is no value that it can have.") from None
    return values
