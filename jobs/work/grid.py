"""Running a grid's runs in turn. `grid.json` lists every run with its values, whether or not it has begun."""

import gc
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from jobs.run import manifest
from jobs.run.files import paths_in
from jobs.settings import CompareSettings, JobSettings
from jobs.settings.grid import GRID, GridCell
from jobs.sharing import shared_message
from jobs.wording import listed
from jobs.work.signals import Stopped
from steering.errors import InputError
from steering.files import atomic_write, explaining_file_errors

log = logging.getLogger(__name__)

T = TypeVar("T")


def read_grid(folder: Path) -> dict[str, dict[str, str]]:
    try:
        return msgspec.json.decode((folder / GRID).read_bytes(), type=dict[str, dict[str, str]])
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise InputError(
            f"{folder / GRID} is damaged, or not stylevec's. Move it away, and run the grid again."
        ) from error


def grid_folder(cells: Sequence[GridCell[Any]]) -> Path:
    folder: Path = cells[0].settings.out.parent
    if folder.is_file() or (folder / manifest.NAME).exists():
        raise InputError(f"--out {folder} is a single run or a file. A grid needs a folder for its runs.")
    return folder


def write_grid(cells: Sequence[GridCell[Any]]) -> None:
    """List the cells in `grid.json`. An earlier grid's runs stay listed if they have begun."""
    folder = grid_folder(cells)
    stored = read_grid(folder)
    runs = {name: values for name, values in stored.items() if (folder / name).exists()}
    runs |= {cell.settings.out.name: cell.values for cell in cells}
    if runs != stored:
        with atomic_write(folder / GRID) as file:
            file.write(json.dumps(runs, indent=2).encode() + b"\n")


def failure_file(run: Path) -> Path:
    """Return the file that says why a run failed. It is beside the run's folder, since that may not exist."""
    return run.with_name(f".{run.name}.failed")


@contextmanager
def noting_failure(settings: JobSettings | CompareSettings) -> Iterator[None]:
    """If a run of a grid fails, save the error's message, so that the study can say why the run is missing."""
    run = settings.folder
    if not (run.parent / GRID).exists() or not run.name:
        yield
        return
    with suppress(OSError):
        failure_file(run).unlink()
    try:
        with explaining_file_errors():
            yield
    except Stopped:
        raise
    except Exception as error:
        with suppress(OSError), atomic_write(failure_file(run)) as file:
            file.write(_shareable_message(error, settings).encode(errors="replace"))
        raise


def _shareable_message(error: Exception, settings: JobSettings | CompareSettings) -> str:
    """Return the error's message on one line, with the command's paths as `jobs.sharing` shows them."""
    paths: list[Path] = []
    for line in settings.command_line():
        for word in line[1:]:
            paths += paths_in(word)
    spellings = [str(path) for path in paths] + [str(path.resolve()) for path in paths]
    message = " ".join(str(error).split()) or type(error).__name__
    return shared_message(message, spellings)


def run_grid(cells: Sequence[GridCell[Any]], work: Callable[[Any], T]) -> list[T]:
    """Call `work` with each cell's settings. A run that fails does not stop the others.

    The failures are raised at the end as one error, which is an InputError if every one of them was.
    """
    write_grid(cells)
    results = []
    failed = []
    all_are_input_errors = True
    for number, cell in enumerate(cells, 1):
        log.info("Run %d of %d: %s", number, len(cells), cell.settings.out)
        try:
            results.append(work(cell.settings))
        except Stopped:
            raise
        except Exception as error:
            is_input_error = isinstance(error, InputError)
            log.error("%s failed: %s", cell.settings.out, error, exc_info=not is_input_error)
            failed.append(cell.settings.out.name)
            all_are_input_errors &= is_input_error
        gc.collect()  # so that the run's model is gone before the next one loads
    if failed:
        message = f"{len(failed)} of the grid's {len(cells)} runs failed, as logged above: {listed(failed)}."
        error_type = InputError if all_are_input_errors else ChildProcessError
        raise error_type(f"{message} The same command tries them again.")
    return results
