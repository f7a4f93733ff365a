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


class _Stream:
    """After a failed write, the stream's output is discarded, so that Python's last flush cannot fail too."""

    def __init__(self, stream: TextIO, on_error: Callable[[OSError], None]) -> None:
        self._stream, self._on_error = stream, on_error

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
    """The work goes on when its log has no reader. A result that cannot be written is an error."""

    def refuse(error: OSError) -> None:
        if isinstance(error, BrokenPipeError):
            raise ReaderGone
        raise InputError(f"Cannot write to standard output: {error.strerror}.")

    with (
        Path(os.devnull).open("w") as nowhere,  # Python gives None for a stream that was closed before it started
        redirect_stdout(_Stream(sys.stdout or nowhere, refuse)),
        redirect_stderr(_Stream(sys.stderr or nowhere, lambda _: None)),
    ):
        yield


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + self.format(record), file=sys.stderr)


@contextmanager
def logging_to_stderr() -> Iterator[None]:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    handler, loggers = _AboveTheBar(), [logging.getLogger(name) for name in PACKAGES]
    for logger in loggers:
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)


def table(rows: Sequence[Sequence[object]]) -> str:
    """The first column to the left and the others to the right."""
    cells = [[f"{cell:,}" if isinstance(cell, int) else printable(str(cell)) for cell in row] for row in rows]
    first, *others = (max(map(len, column)) for column in zip(*cells, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]).rstrip() for row in cells)
