"""`run.json`: the settings of a run, and what was measured on its model."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Self

from steering.errors import InputError
from steering.files import atomic_write

FORMAT = 1
NAME = "run.json"


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format: int = FORMAT
    model: str
    revision: str | None  # the hub's commit, which is what every resume loads
    revision_name: str | None  # as the user gave it
    dtype: str
    layers: list[int]
    recipe: str
    recipe_version: int
    seed: int
    corpus: str  # a digest of the rows' ids
    sources: list[str]
    fingerprint: str | None = None  # of the sources' bytes
    max_chars: int | None
    limit: int | None
    even_sample: bool = False  # whether the classes take turns after `max_chars`; a run without the key has them before

    width: int
    start_ids: list[int]
    residual_rms: list[float]
    step_sizes: list[float]
    max_sentence_tokens: int

    # None until `train` first runs.
    max_loss: float | None = None
    max_steps: int | None = None
    # None until `activations` first runs.
    pooling: str | None = None
    activation_limit: int | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            values = json.loads((folder / NAME).read_bytes())
            if values["format"] <= FORMAT:
                return cls(**{field.name: values[field.name] for field in fields(cls) if field.name in values})
        except (FileNotFoundError, NotADirectoryError) as error:
            raise InputError(
                f"{folder} is not a run: it has no {NAME}. Name the --out of a `stylevec train`."
            ) from error
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{folder / NAME} is not stylevec's, or is damaged. Name another folder.") from error
        raise InputError(
            f"{folder} is a run of format {values['format']}, and this stylevec reads up to {FORMAT}. Upgrade stylevec."
        )

    def write(self, folder: Path, *, first_wins: bool = False) -> None:
        with atomic_write(folder / NAME, first_wins=first_wins) as file:
            file.write(json.dumps(asdict(self), indent=2).encode() + b"\n")
