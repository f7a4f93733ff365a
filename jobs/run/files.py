"""Reading and writing a run's files while other workers change them.

A file may go at any moment, be torn, or belong to another run. Arrow is given only its own files and buffers: its
threads may release a Python one while Python shuts down, which aborts the process (apache/arrow 34314 and 50482).
"""

import errno
import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from steering.errors import InputError
from steering.files import atomic_path

log = logging.getLogger(__name__)


def short_digest(value: object) -> str:
    """Return a digest of anything that JSON or `repr` can write."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:16]


class Gone(Exception):
    """A listed file was merged away or set aside."""


def is_gone(error: BaseException) -> bool:
    """Return whether the error means that the file was deleted. NFS raises ESTALE if another node deleted it."""
    return isinstance(error, FileNotFoundError) or getattr(error, "errno", None) == errno.ESTALE


@contextmanager
def unless_gone() -> Iterator[None]:
    """Skip the rest of the block if a file goes meanwhile."""
    try:
        yield
    except (Gone, OSError) as error:
        if not isinstance(error, Gone) and not is_gone(error):
            raise


def set_aside(path: Path) -> None:
    """Move a torn file to RUN/torn, where no reader looks."""
    target = _move_to_torn(path, "torn")
    log.warning("%s is torn and was moved to %s. Resuming the run does its work again.", path, target)


@dataclass(frozen=True)
class Identity:
    """A run's id, which each of its files carries."""

    folder: Path
    id: str | None

    def require_current(self) -> None:
        """Stop the job if its run was removed, and perhaps begun anew, so that it writes nothing into that folder."""
        path = self.folder / "run.json"
        for _ in range(3):  # on NFS a read fails if the file is replaced at that moment
            with suppress(ValueError, AttributeError), unless_gone():
                if json.loads(path.read_bytes()).get("id") == self.id:
                    return
        raise InputError(f"The run in {self.folder} was removed or replaced while this job ran, so the job stops.")

    def require_own(self, path: Path, file_run_id: str | None) -> None:
        """Set the file aside and raise `Gone` if it carries another run's id."""
        if (file_run_id or None) != self.id:
            self.require_current()  # it may be this process that belongs to another run
            target = _move_to_torn(path, "foreign")
            log.warning("%s belongs to another run, and was moved to %s.", path, target)
            raise Gone


def _move_to_torn(path: Path, suffix: str) -> Path:
    target = path.parent.parent / "torn" / f"{path.parent.name}-{path.name}.{suffix}"
    target.parent.mkdir(exist_ok=True)
    with unless_gone():
        path.replace(target)
    return target


@contextmanager
def arrow_reader(path: Path) -> Iterator[pa.NativeFile]:
    with _python_errors(path), pa.OSFile(os.fsencode(path)) as file:
        yield file


@contextmanager
def arrow_writer(path: Path, *, first_wins: bool = False) -> Iterator[pa.NativeFile]:
    """Open a file for Arrow to write. It appears whole or not at all."""
    with (
        atomic_path(path, first_wins=first_wins) as draft,
        _python_errors(path),
        pa.OSFile(os.fsencode(draft), "wb") as file,
    ):
        yield file


@contextmanager
def _python_errors(path: Path) -> Iterator[None]:
    """Add the file's name to Arrow's errors. One without an errno is about the file's content, and stays as it is."""
    try:
        yield
    except OSError as error:
        number = errno.EISDIR if os.path.isdir(path) else error.errno  # noqa: PTH112, since Path's raises on ESTALE
        if number and not error.filename:
            raise OSError(number, os.strerror(number), str(path)) from error
        raise


def paths_in(word: str) -> list[Path]:
    """Return all existing files and folders that FILE, LABEL=FILE or CORPUS:DIR can mean."""
    names = [word]
    for index, character in enumerate(word[:-1]):
        if character in "=:":
            names.append(word[index + 1 :])
    # Unlike Path's methods, these never raise.
    expanded = [os.path.expanduser(name) for name in names]  # noqa: PTH111
    return [Path(name) for name in expanded if os.path.exists(name)]  # noqa: PTH110
