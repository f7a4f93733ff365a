"""The runs of a grid, in turn."""

import gc
import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jobs.run.grid_file import write_grid
from jobs.settings.grid import Cell
from jobs.wording import listed
from jobs.work.signals import Stopped
from steering.errors import InputError
from steering.files import explaining_file_errors

log = logging.getLogger(__name__)

T = TypeVar("T")


def run_grid(cells: Sequence[Cell[Any]], work: Callable[[Any], T]) -> list[T]:
    """A run that fails does not stop the others. The error at the end is an InputError if all of theirs were."""
    write_grid(cells)
    results, failed, is_bad_input = [], [], True
    for number, cell in enumerate(cells, 1):
        log.info("Run %d of %d: %s", number, len(cells), cell.settings.out)
        try:
            with explaining_file_errors():
                results.append(work(cell.settings))
        except Stopped:
            raise
        except Exception as error:
            is_expected = isinstance(error, InputError)
            log.error("%s failed: %s", cell.settings.out, error, exc_info=not is_expected)
            failed.append(cell.settings.out.name)
            is_bad_input &= is_expected
        gc.collect()  # so that the run's model is gone before the next one loads
    if failed:
        message = f"{len(failed)} of the grid's {len(cells)} runs failed, as logged above: {listed(failed)}."
        raise (InputError if is_bad_input else ChildProcessError)(f"{message} The same command tries them again.")
    return results
