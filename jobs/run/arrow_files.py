"""Arrow's own files, with Python's errors.

Arrow must not hold a Python file or buffer. Its threads may release one while Python shuts down, which aborts the
process (apache/arrow 34314 and 50482).
"""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from steering.files import atomic_path


@contextmanager
def arrow_reader(path: Path) -> Iterator[pa.NativeFile]:
    with _python_errors(path), pa.OSFile(os.fsencode(path)) as file:
        yield file


@contextmanager
def arrow_writer(path: Path) -> Iterator[pa.NativeFile]:
    """The file appears whole or not at all."""
    with atomic_path(path) as draft, _python_errors(path), pa.OSFile(os.fsencode(draft), "wb") as file:
        yield file


@contextmanager
def _python_errors(path: Path) -> Iterator[None]:
    """Arrow's errors name no file. One without an errno is about the file's content, and stays as it is."""
    try:
        yield
    except OSError as error:
        number = errno.EISDIR if os.path.isdir(path) else error.errno  # noqa: PTH112, since Path's raises on ESTALE
        if number and not error.filename:
            raise OSError(number, os.strerror(number), str(path)) from error
        raise
