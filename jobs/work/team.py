"""The workers that are at work on a run, and how they share units of work, with no file lock and no shared clock.

Each worker rewrites a file of its own every second. One whose file stops changing is dead, and its claims are free. If
that is ever thought of a live worker, its unit is done twice, which is harmless.
"""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Self

import msgspec
import psutil

from jobs.run.files import short_digest, unless_gone
from jobs.run.folder import WORKER_FILE
from steering.files import atomic_write

BEAT_SECONDS = 1.0
POLL_SECONDS = 0.2
DEAD_AFTER_SECONDS = 20


class Member(msgspec.Struct, frozen=True):
    """What a worker tells the others."""

    name: str
    rank: int = 0
    count: int = 1
    shard: tuple[int, int] | None = None
    sentences: str = ""  # the same for workers that split the same sentences
    host: str = msgspec.field(default_factory=socket.gethostname)
    pid: int = msgspec.field(default_factory=os.getpid)


class Team:
    """This worker is a member inside a `with` block."""

    def __init__(self, folder: Path, member: Member) -> None:
        self._folder = folder
        self._member = member
        self._last_changes: dict[str, tuple[bytes, float]] = {}  # by worker, its file's content and when that was new
        self._has_left = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        self.announce(self._member)
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._has_left.set()
        self._heart.join()
        with unless_gone():
            self._file_of(self._member.name).unlink()

    def announce(self, member: Member) -> None:
        self._member = member
        with atomic_write(self._file_of(member.name)) as file:
            file.write(self._content(beat=0))

    def others(self) -> list[Member]:
        """Return the other workers that are alive."""
        names = [path.name.removeprefix(WORKER_FILE) for path in self._folder.glob(f"{WORKER_FILE}*")]
        members = [self._if_alive(name) for name in names if name != self._member.name]
        return [member for member in members if member]

    def share(self, stage: str, left: Callable[[], Sequence[str]], do: Callable[[str], None], *, waits: bool) -> bool:
        """Do any of the units that are `left` and that no other worker is doing, one at a time.

        Return whether none is left. With `waits`, a worker stays until then, and takes over from any that dies.
        """
        done_here: set[str] = set()  # a job with other settings may undo a unit, and the two must not take turns
        while units := [unit for unit in left() if unit not in done_here]:
            free = next((unit for unit in units if not self.is_claimed(stage, unit)), None)
            if free is not None:
                with self._claiming(stage, free) as is_mine:
                    if is_mine and free in left():  # another worker may have finished it meanwhile
                        do(free)
                        done_here.add(free)
            elif not waits:
                return False
            else:
                while all(self.is_claimed(stage, unit) for unit in units):
                    time.sleep(POLL_SECONDS)
        return True

    def is_claimed(self, stage: str, unit: str) -> bool:
        for path in self._claim_files(stage, unit):
            holder = _read(path)
            if holder is None:
                break
            if self._if_alive(holder.decode(errors="replace")):
                return True
        return False

    @contextmanager
    def _claiming(self, stage: str, unit: str) -> Iterator[bool]:
        """A dead worker's claim is not replaced, since two might do that at once. The next one is made instead."""
        name = self._member.name
        passed = []
        for path in self._claim_files(stage, unit):
            while (content := _read(path)) is None:
                with atomic_write(path, first_wins=True) as file:
                    file.write(name.encode())
            holder = content.decode(errors="replace")
            passed.append(path)
            if holder == name:
                break
            if self._if_alive(holder):
                yield False
                return
        try:
            yield True
        finally:
            for path in reversed(passed):
                with unless_gone():
                    path.unlink()

    def _claim_files(self, stage: str, unit: str) -> Iterator[Path]:
        return (self._folder / f".claim-{stage}-{short_digest(unit)}-{number}" for number in count())

    def _if_alive(self, name: str) -> Member | None:
        """A worker that is found dead loses its file, so that no other has to wait to find that out."""
        path = self._file_of(name)
        content = _read(path)
        if content is None:
            return None
        if name not in self._last_changes or content != self._last_changes[name][0]:
            self._last_changes[name] = content, time.monotonic()
        is_silent = time.monotonic() - self._last_changes[name][1] > DEAD_AFTER_SECONDS

        with suppress(ValueError):
            member = msgspec.json.decode(content.partition(b"\n")[0], type=Member)
            has_ended = member.host == self._member.host and not _is_running(member.pid)
            if not is_silent and not has_ended:
                return member
        with unless_gone():
            path.unlink()
        return None

    def _beat(self) -> None:
        path = self._file_of(self._member.name)
        for beat in count(1):
            if self._has_left.wait(BEAT_SECONDS):
                return
            with suppress(OSError):
                if path.exists():
                    with path.open("r+b") as file:
                        file.seek(-len(_stamp(beat)), os.SEEK_END)
                        file.write(_stamp(beat))
                elif (self._folder / "run.json").exists():  # another worker took this one for dead
                    self.announce(self._member)

    def _content(self, beat: int) -> bytes:
        return msgspec.json.encode(self._member) + b"\n" + _stamp(beat)

    def _file_of(self, name: str) -> Path:
        return self._folder / f"{WORKER_FILE}{name}"


def _stamp(beat: int) -> bytes:
    return b"%012d" % beat


def _is_running(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _read(path: Path) -> bytes | None:
    with unless_gone():
        return path.read_bytes()
    return None
