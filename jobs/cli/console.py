"""What goes to the terminal: logs to standard error, and tables for standard output."""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from jobs.wording import printable
from steering.errors import InputError

PACKAGES = ("jobs", "steering", "trainer")


class ReaderGone(Exception):
    """The program that reads standard output, such as `head`, has closed it."""


class _GuardedStream:
    """A stream that reports a failed write to `on_error`.

    Its later output is discarded, so that Python's last flush cannot fail too.
    """

    def __init__(self, stream: TextIO, on_error: Callable[[OSError], None]) -> None:
        self._stream = stream
        self._on_error = on_error

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._call(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._call(self._stream.flush)

    def _call(self, method: Callable[..., object], *arguments: str) -> None:
        try:
            method(*arguments)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            self._on_error(error)


@contextmanager
def standard_streams() -> Iterator[None]:
    """Guard both output streams: a failed write is an error on standard output, and is ignored on standard error.

    So the work goes on when its log has no reader, but a result is never lost silently.
    """

    def refuse(error: OSError) -> None:
        if isinstance(error, BrokenPipeError):
            raise ReaderGone
        raise InputError(f"Cannot write to standard output: {error.strerror}.")

    with (
        Path(os.devnull).open("w") as nowhere,  # Python gives None for a stream that was closed before it started
        redirect_stdout(_GuardedStream(sys.stdout or nowhere, refuse)),
        redirect_stderr(_GuardedStream(sys.stderr or nowhere, lambda _: None)),
    ):
        yield


class _ProgressBarHandler(logging.Handler):
    """Writes log records above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + self.format(record), file=sys.stderr)


@contextmanager
def logging_to_stderr() -> Iterator[None]:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    handler = _ProgressBarHandler()
    loggers = [logging.getLogger(name) for name in PACKAGES]
    for logger in loggers:
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)


def table(rows: Sequence[Sequence[object]]) -> str:
    """Return the rows as text, with the first column aligned to the left and the others to the right."""
    text_rows = [list(map(_cell_text, row)) for row in rows]
    first_width, *other_widths = (max(map(len, column)) for column in zip(*text_rows, strict=True))
    lines = []
    for first_cell, *other_cells in text_rows:
        aligned = [first_cell.ljust(first_width), *map(str.rjust, other_cells, other_widths)]
        lines.append("  ".join(aligned).rstrip())
    return "\n".join(lines)


def _cell_text(cell: object) -> str:
    return f"{cell:,}" if isinstance(cell, int) else printable(str(cell))
