"""`run.json`: a run's settings, what was measured on its model, and which settings a later command may change."""

import datetime
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec

from jobs.run import upgrade
from jobs.settings import JobSettings
from jobs.wording import cause
from steering.errors import InputError
from steering.files import atomic_write

FORMAT = 1
NAME = "run.json"

Count = Annotated[int, msgspec.Meta(gt=0)]
Index = Annotated[int, msgspec.Meta(ge=0)]
Loss = Annotated[float, msgspec.Meta(gt=0)]

FIXED = ("model", "layers", "recipe", "dtype", "seed", "max_chars", "whole_texts", "hold_out")
FIXED_ONCE_SET = ("max_loss", "pooling")
GROWING = ("limit", "max_steps", "activation_limit")
NAMES = (*FIXED, *FIXED_ONCE_SET, *GROWING, "revision")


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format: int = FORMAT
    id: str | None = None  # each of the run's files carries it
    model: str
    model_fingerprint: str | None = None  # of its weights, config and tokenizer
    revision: str | None  # the hub's commit, which is what every resume loads
    revision_name: str | None  # as the user gave it
    dtype: str
    layers: list[Index]
    recipe: str
    recipe_version: int
    seed: int
    corpus: str  # a digest of the ids of DATA's rows
    sources: list[str]
    fingerprint: str | None = None  # of the sources' bytes
    descriptions: dict[str, str] | None = None  # by label, where the model writes every row
    neutral_rows: Count | None = None  # that the model is asked to write, where DATA has one class
    max_chars: Count | None
    limit: Count | None
    hold_out: float = 0.0  # the share of each class that is kept for judging and testing
    even_sample: bool = True  # whether the classes take turns after `max_chars`
    whole_pairs: bool = True  # whether `max_chars` takes a pair's other rows out too
    whole_texts: bool = False  # or else the long ones are cut into sentences
    has_history: bool = True  # whether `history/` goes back to the run's first command
    has_ledger: bool = True  # whether `stages/` does
    date: datetime.date = field(default_factory=datetime.date.today)  # which some chat templates write into prompts
    chat_template: str | None = None  # its digest, if the run's rows go through it

    width: Count
    start_ids: Annotated[list[Index], msgspec.Meta(min_length=1)]
    residual_rms: list[float]
    step_sizes: list[float]
    max_sentence_tokens: Count
    context_tokens: Count | None = None  # the most for a prompt and its answer together

    # None until `train` first runs.
    max_loss: Loss | None = None  # training goes on until the loss is under it
    loss_filter: Loss | None = None  # a sentence is kept under it; `aggregate` may change it
    max_steps: Count | None = None
    # None until `activations` first runs.
    pooling: Literal["last", "mean"] | None = None
    activation_limit: Count | None = None
    methods: list[str] = field(default_factory=list)  # the on-request methods that have been asked for

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            values = json.loads((folder / NAME).read_bytes())
            if values["format"] <= FORMAT:
                manifest = msgspec.convert(upgrade.manifest(values, folder), cls)
                if not len(manifest.layers) == len(manifest.residual_rms) == len(manifest.step_sizes) > 0:
                    raise ValueError("layers, residual_rms and step_sizes differ in length")
                return manifest
        except (FileNotFoundError, NotADirectoryError) as error:
            raise InputError(
                f"{folder} is not a run: it has no {NAME}. Name the --out of a `stylevec train`."
            ) from error
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{folder / NAME} is not stylevec's, or is damaged ({cause(error)}). Mend it, or name another folder."
            ) from error
        raise InputError(
            f"{folder} is a run of format {values['format']}, and this stylevec reads up to {FORMAT}. Upgrade stylevec."
        )

    @property
    def has_written_rows(self) -> bool:
        """Whether the model writes some of the corpus."""
        return bool(self.descriptions or self.neutral_rows)

    def has_model_of(self, other: "Manifest") -> bool:
        if self.model_fingerprint and other.model_fingerprint:
            return self.model_fingerprint == other.model_fingerprint
        return (self.model, self.width) == (other.model, other.width)

    def write(self, folder: Path, *, first_wins: bool = False) -> None:
        with atomic_write(folder / NAME, first_wins=first_wins) as file:
            file.write(json.dumps(asdict(self), indent=2, default=str).encode() + b"\n")


def reconciled(manifest: Manifest, settings: JobSettings, available: Callable[[], int]) -> Manifest:
    """Return the run's settings as the flags extend them. `available` counts the sentences before any limit."""
    changes: dict[str, Any] = {}
    for name in NAMES:
        stored = getattr(manifest, name)
        requested: Any = getattr(settings, name, None)
        if isinstance(requested, tuple):
            requested = list(requested)
        if requested is None or requested == stored:
            continue
        if name == "revision" and requested == (manifest.revision_name or "main"):
            continue
        if name == "limit" and (stored is None or stored > requested) and requested >= available():
            continue  # both limits take the same sentences
        is_unset = stored is None and name in (*FIXED_ONCE_SET, "max_steps", "activation_limit")
        grows = name in GROWING and stored is not None and requested > stored
        if not is_unset and not grows:
            raise InputError(_refusal(name, stored, requested))
        changes[name] = requested
    return replace(manifest, **changes)


def merged(stored: Manifest, extended: Manifest) -> Manifest:
    """Return the stored settings with a job's extensions. If two jobs extend a setting, the larger value stays."""
    changes: dict[str, Any] = {
        "loss_filter": stored.loss_filter or extended.loss_filter,
        "methods": sorted({*stored.methods, *extended.methods}),
    }
    for name in (*FIXED_ONCE_SET, *GROWING):
        values = [value for value in (getattr(stored, name), getattr(extended, name)) if value is not None]
        if name in FIXED_ONCE_SET and len(set(values)) > 1:
            raise InputError(_refusal(name, *values))
        if name == "limit" and len(values) < 2:
            changes[name] = None  # no limit is the largest limit
        else:
            changes[name] = max(values, default=None)
    return replace(stored, **changes)


def _refusal(name: str, stored: Any, requested: Any) -> str:
    flag = "--" + name.replace("_", "-")
    has = f"no {flag}" if stored is None or stored is False else _as_typed(flag, stored)
    rule = "can only grow" if name in GROWING else "cannot change"
    cure = "Leave the flag out to resume, or give another --out."
    if name == "max_loss":
        cure += " To change the filter alone, use `stylevec aggregate RUN --max-loss X`."
    return f"The run has {has}, which {rule}, but {_as_typed(flag, requested)} was given. {cure}"


def _as_typed(flag: str, value: Any) -> str:
    if value is True:
        return flag
    if isinstance(value, list):
        return f"{flag} {','.join(map(str, value))}"
    return f"{flag} {value}"
