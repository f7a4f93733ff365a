"""A settings file's `[grid]`: one run for each combination of its values."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from jobs.settings.commands import JobSettings, RunSettings
from jobs.settings.config import checked_value, config_path, read_table, settings_from
from jobs.sharing import BY_CLASS
from steering.errors import InputError

S = TypeVar("S", bound=JobSettings)

MOST_RUNS = 256
NOT_VARIED = ("out", "shard", "track")
LONGEST_NAME = 120
GRID = "grid.json"  # beside the runs of a grid


@dataclass(frozen=True)
class GridCell(Generic[S]):
    values: dict[str, str]  # by the grid's own keys, as they would be typed after the flag
    settings: S  # `out` is the run's own folder


def grid_from(kind: type[S], config: str | Path | None = None, **keywords: Any) -> list[GridCell[S]]:
    """Return a cell for each run of the file's grid, or none without a grid. A keyword narrows its key to one value."""
    if config is None:
        return []
    path = config_path(config)
    table = read_table(path).get("grid")
    if table is None:
        return []
    if not isinstance(table, dict) or not table:
        raise InputError(f"{path} has an empty grid. Under [grid], give lists such as seed = [0, 1].")
    axes = {key: _axis(path, key, table[key], keywords) for key in sorted(table, key=_field_name)}
    size = math.prod(map(len, axes.values()))
    if size > MOST_RUNS:
        raise InputError(
            f"The grid in {path} has {size:,} runs, and the most is {MOST_RUNS}. Split it into several files."
        )

    cells: list[GridCell[S]] = []
    for texts in product(*axes.values()):
        typed = dict(zip(axes, texts, strict=True))
        varied = {_field_name(key): axes[key][text] for key, text in typed.items() if _field_name(key) in kind.flags()}
        settings = settings_from(kind, config, **(keywords | varied))
        known_runs = _listed_runs(settings.out) | {cell.settings.out.name: cell.values for cell in cells}
        known_name = next((name for name, values in known_runs.items() if values == typed), None)
        folder_name = known_name or _folder_name(typed, known_runs)
        cells.append(GridCell(typed, replace(settings, out=settings.out / folder_name)))
    return cells


def _axis(path: Path, key: str, values: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the distinct values of one of the grid's keys, each under the text that one would type for it."""
    name = _field_name(key)
    flag = RunSettings.flags().get(name)
    if not flag or name in NOT_VARIED:
        raise InputError(
            f"The grid in {path} sets {key!r}, which is no flag that can vary. Put other keys above [grid]."
        )
    if not isinstance(values, list) or not values:
        raise InputError(f"The grid in {path} needs a list of values for {key}, such as {key} = [0, 1].")
    if keywords.get(name) is not None:
        values = [keywords[name]]

    distinct: dict[str, Any] = {}
    for value in values:
        checked = checked_value(path, key, flag, value)
        # A text is shown as it was written, since checking may have made an absolute path of it.
        shown = value if isinstance(value, str) and isinstance(checked, str | None) else checked
        distinct.setdefault(_text(shown, flag.separator or " "), value)
    return distinct


def _text(value: object, separator: str) -> str:
    if isinstance(value, tuple):
        return separator.join(map(str, value))
    if isinstance(value, bool):
        return str(value).lower()
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _listed_runs(folder: Path) -> dict[str, dict[str, str]]:
    """Return the values of each run that the folder lists. A damaged list is reported later, before it is written."""
    with suppress(OSError, ValueError):
        return msgspec.convert(json.loads((folder / GRID).read_bytes()), dict[str, dict[str, str]])
    return {}


def _folder_name(typed: Mapping[str, str], known_runs: Mapping[str, Mapping[str, str]]) -> str:
    """Return a run's folder name, such as `layers-1,2_seed-0`.

    Other people see the name, so a request or a system prompt appears in it only as a number.
    """
    parts = []
    for key, text in typed.items():
        is_private = _field_name(key) in (*BY_CLASS, "system")
        shown = _number_for(key, text, known_runs) if is_private else _safe(text, 48)
        parts.append(f"{key.replace('_', '-')}-{shown}")
    name = "_".join(parts)
    return name if len(name) <= LONGEST_NAME else _safe(name, LONGEST_NAME)


def _number_for(key: str, text: str, known_runs: Mapping[str, Mapping[str, str]]) -> str:
    """Return the number that this value has in a known run's name, or else the next unused number."""
    numbers_of_text = [_number_in(name, key) for name, values in known_runs.items() if values.get(key) == text]
    if numbers_of_text and numbers_of_text[0]:
        return numbers_of_text[0]
    used_numbers = [int(_number_in(name, key) or 0) for name in known_runs]
    return str(1 + max(used_numbers, default=0))


def _number_in(name: str, key: str) -> str:
    match = re.search(rf"(?<![^_]){key}-(\d+)(?![^_])", name)
    return match[1] if match else ""


def _safe(text: str, max_length: int) -> str:
    """Make a text fit for a folder's name. If it has to change, a hash sets it apart from similar texts."""
    if re.fullmatch(r"[a-z0-9,.+-]*[a-z0-9]", text) and len(text) <= max_length:
        return text
    last_component = text.rstrip("/").rpartition("/")[2]
    stem = re.sub(r"[^A-Za-z0-9,.]+", "-", last_component)[: max_length - 7].strip("-.")
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]
    return f"{stem}-{digest}".lstrip("-")


def _field_name(key: str) -> str:
    return key.replace("-", "_")
