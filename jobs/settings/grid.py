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
class Cell(Generic[S]):
    values: dict[str, str]  # by the grid's own keys, as they would be typed after the flag
    settings: S  # `out` is the run's own folder


def grid_from(kind: type[S], config: str | Path | None = None, **given: Any) -> list[Cell[S]]:
    """Empty without a grid. A flag that is given narrows its key to that one value."""
    if config is None or (table := read_table(path := config_path(config)).get("grid")) is None:
        return []
    if not isinstance(table, dict) or not table:
        raise InputError(f"{path} has an empty grid. Under [grid], give lists such as seed = [0, 1].")
    axes = {
        key: _axis(path, key, values, given) for key, values in sorted(table.items(), key=lambda item: _name(item[0]))
    }
    if (size := math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise InputError(
            f"The grid in {path} has {size:,} runs, and the most is {MOST_RUNS}. Split it into several files."
        )

    cells: list[Cell[S]] = []
    for combination in product(*(axis.items() for axis in axes.values())):
        typed = {key: text for key, (text, _) in zip(axes, combination, strict=True)}
        varied = {
            _name(key): value for key, (_, value) in zip(axes, combination, strict=True) if _name(key) in kind.flags()
        }
        settings = settings_from(kind, config, **{**given, **varied})
        known = _listed_runs(settings.out) | {cell.settings.out.name: cell.values for cell in cells}
        name = next((name for name, values in known.items() if values == typed), None) or _folder_name(typed, known)
        cells.append(Cell(typed, replace(settings, out=settings.out / name)))
    return cells


def _axis(path: Path, key: str, values: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The distinct values, each under its text."""
    if not (flag := RunSettings.flags().get(_name(key))) or _name(key) in NOT_VARIED:
        raise InputError(
            f"The grid in {path} sets {key!r}, which is no flag that can vary. Put other keys above [grid]."
        )
    if not isinstance(values, list) or not values:
        raise InputError(f"The grid in {path} needs a list of values for {key}, such as {key} = [0, 1].")
    distinct: dict[str, Any] = {}
    for value in values if given.get(_name(key)) is None else [given[_name(key)]]:
        checked = checked_value(path, key, flag, value)
        shown = value if isinstance(value, str) and isinstance(checked, str | None) else checked  # not an absolute path
        text = (flag.separator or " ").join(map(str, shown)) if isinstance(shown, tuple) else _text(shown)
        distinct.setdefault(text, value)
    return distinct


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _listed_runs(folder: Path) -> dict[str, dict[str, str]]:
    """A damaged list is reported when it is about to be written."""
    with suppress(OSError, ValueError):
        return msgspec.convert(json.loads((folder / GRID).read_bytes()), dict[str, dict[str, str]])
    return {}


def _folder_name(typed: Mapping[str, str], known: Mapping[str, Mapping[str, str]]) -> str:
    """Such as `layers-1,2_seed-0`. A name is shown to others, so a request or a system prompt gets only a number."""
    parts = []
    for key, text in typed.items():
        shown = _safe(text, 48)
        if _name(key) in (*BY_CLASS, "system"):
            shown = next((_number_in(name, key) for name, values in known.items() if values.get(key) == text), "")
            shown = shown or str(1 + max((int(_number_in(name, key) or 0) for name in known), default=0))
        parts.append(f"{_name(key).replace('_', '-')}-{shown}")
    return name if len(name := "_".join(parts)) <= LONGEST_NAME else _safe(name, LONGEST_NAME)


def _number_in(name: str, key: str) -> str:
    found = re.search(rf"(?<![^_]){key}-(\d+)(?![^_])", name)
    return found[1] if found else ""


def _safe(text: str, most: int) -> str:
    """A text that cannot stand in a name is shortened, and gets a hash that sets it apart from its like."""
    if re.fullmatch(r"[a-z0-9,.+-]*[a-z0-9]", text) and len(text) <= most:
        return text
    stem = re.sub(r"[^A-Za-z0-9,.]+", "-", text.rstrip("/").rpartition("/")[2])[: most - 7].strip("-.")
    return f"{stem}-{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:6]}".lstrip("-")


def _name(key: str) -> str:
    return key.replace("-", "_")
