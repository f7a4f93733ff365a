"""`stages/`: what was asked of each stage, and the settings and inputs from which each of its units was made.

Each record is a file of its own, so workers and jobs never write over each other's.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec

from jobs.run import upgrade
from jobs.run.files import short_digest, unless_gone
from jobs.run.folder import Run
from steering.files import atomic_write

FOLDER = "stages"
WHOLE = ""  # the unit of a stage that has only one


@dataclass(frozen=True)
class Asked:
    stage: str
    unit: str = WHOLE
    flags: dict[str, Any] = field(default_factory=dict)  # as they were given, for a command that leaves them out
    settings: dict[str, Any] = field(default_factory=dict)  # the flags that decide the result, with files by content
    is_wanted: bool = True


@dataclass(frozen=True)
class Finished:
    stage: str
    unit: str = WHOLE
    settings: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)  # by name, a digest of each thing that it read or wrote
    seconds: float = 0.0
    count: int = 1  # of the things that `status` counts in this stage

    def is_current(self, digest_now: Callable[[str], str]) -> bool:
        """Return whether every input still has the digest that it had."""
        return all(digest_now(name) == digest for name, digest in self.inputs.items())


Record = TypeVar("Record", Asked, Finished)


@dataclass(frozen=True)
class Ledger:
    """One stage's records, by unit."""

    asked: dict[str, Asked]
    finished: dict[str, Finished]

    @classmethod
    def read(cls, run: Run, stage: str) -> Self:
        asked, finished = ([], []) if run.manifest.has_ledger else upgrade.ledger(run.path, stage)
        return cls(_records(run, stage, Asked, asked), _records(run, stage, Finished, finished))

    def is_done(self, asked: Asked, digest_now: Callable[[str], str]) -> bool:
        """This is the one rule: a unit is done if it was made with these settings, and no input has changed since."""
        finished = self.finished.get(asked.unit)
        return finished is not None and finished.settings == asked.settings and finished.is_current(digest_now)


def store_implied(run: Run, stage: str) -> None:
    """Write the records that an earlier release's files imply, before any of those files is rewritten."""
    if run.manifest.has_ledger:
        return
    ledger = Ledger.read(run, stage)
    records: list[Asked | Finished] = [*ledger.asked.values(), *ledger.finished.values()]
    for record in records:
        if not _path_of(run, record).exists():
            store(run, record)


def store(run: Run, record: Asked | Finished) -> bool:
    """Write the record unless it is there already, and say whether it was new."""
    path = _path_of(run, record)
    content = json.dumps(asdict(record), indent=2).encode() + b"\n"
    with unless_gone():
        if path.read_bytes() == content:
            return False
    run.identity.require_current()
    with atomic_write(path) as file:
        file.write(content)
    return True


def _records(run: Run, stage: str, kind: type[Record], implied: list[dict[str, Any]]) -> dict[str, Record]:
    """Return the stage's records by unit. A damaged record counts as missing, so its work is done again."""
    records = [kind(stage, **values) for values in implied]
    for path in sorted((run.path / FOLDER).glob(_file_name(stage, "*", kind))):
        with unless_gone(), suppress(ValueError):
            records.append(msgspec.convert(json.loads(path.read_bytes()), kind))
    return {record.unit: record for record in records}


def _path_of(run: Run, record: Asked | Finished) -> Path:
    return run.path / FOLDER / _file_name(record.stage, short_digest(record.unit), type(record))


def _file_name(stage: str, unit_digest: str, kind: type) -> str:
    return f"{stage}.{unit_digest}.{kind.__name__.lower()}.json"
