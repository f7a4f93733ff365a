"""`grid.json`: for each run of a grid, its folder's name and its values. It lists the runs that have not begun too."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from jobs.run import manifest
from jobs.settings.grid import Cell
from steering.errors import InputError
from steering.files import atomic_write

NAME = "grid.json"


def read_grid(folder: Path) -> dict[str, dict[str, str]]:
    try:
        return msgspec.json.decode((folder / NAME).read_bytes(), type=dict[str, dict[str, str]])
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise InputError(
            f"{folder / NAME} is damaged, or not stylevec's. Move it away, and run the grid again."
        ) from error


def grid_folder(cells: Sequence[Cell[Any]]) -> Path:
    folder: Path = cells[0].settings.out.parent
    if folder.is_file() or (folder / manifest.NAME).exists():
        raise InputError(f"--out {folder} is a single run or a file. A grid needs a folder for its runs.")
    return folder


def write_grid(cells: Sequence[Cell[Any]]) -> None:
    """An earlier grid's runs stay listed if they have begun."""
    folder = grid_folder(cells)
    stored = read_grid(folder)
    runs = {name: values for name, values in stored.items() if (folder / name).exists()}
    if (runs := runs | {cell.settings.out.name: cell.values for cell in cells}) != stored:
        with atomic_write(folder / NAME) as file:
            file.write(json.dumps(runs, indent=2).encode() + b"\n")
