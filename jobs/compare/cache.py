"""`compare-cache.json`: the slow results so far, each under a digest of what decides it. It is safe to delete.

While a comparison goes on, each worker keeps its new results in a file of its own in `comparing/`.
"""

import logging
import uuid
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypedDict

import msgspec

from jobs.compare.comparison import Influence, LayerProbe, RocCurve
from jobs.run import upgrade
from jobs.run.files import unless_gone
from jobs.run.folder import COMPARISON_CACHE, COMPARISON_PARTS, Run
from jobs.settings.grid import GRID
from steering.evaluation.answering import Store
from steering.files import atomic_write

log = logging.getLogger(__name__)

FORMAT = 1
TABLES = ("replies", "scores", "probes", "halves", "pairs", "influences")

Cosines = dict[str, float | None]  # by label


@dataclass(frozen=True)
class Probing:
    probe: list[LayerProbe] = field(default_factory=list)
    roc: list[RocCurve] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class _Reply(TypedDict):
    token_ids: list[int]
    seconds: float


@dataclass
class _CacheFile:
    run: str | None
    format: int = FORMAT
    replies: dict[str, _Reply] = field(default_factory=dict)
    scores: dict[str, list[float]] = field(default_factory=dict)
    probes: dict[str, Probing] = field(default_factory=dict)
    halves: dict[str, Cosines] = field(default_factory=dict)
    pairs: dict[str, list[float | None]] = field(default_factory=dict)
    influences: dict[str, list[Influence]] = field(default_factory=dict)
    swept: list[str] = field(default_factory=list)  # the groups of vectors that this worker has finished
    expected_answers: int = 0  # in the whole comparison, for `status`

    def take_results_of(self, other: "_CacheFile") -> None:
        for name in TABLES:
            getattr(self, name).update(getattr(other, name))


class ComparisonCache:
    def __init__(self, folder: Path, owner: str | None, require_current: Callable[[], None] = lambda: None) -> None:
        """`owner` names the run, or with no run the model. Another's results are not read."""
        self._folder = folder
        self._require_current = require_current
        self._part = folder / COMPARISON_PARTS / f"{uuid.uuid4().hex}.json"
        self._new = _CacheFile(owner)
        self._known = _CacheFile(owner)
        self._borrowed = _CacheFile(owner)  # from other runs, and not stored again
        self._read_times: dict[Path, int] = {}
        self.swept: set[str] = set()
        self._read(folder / COMPARISON_CACHE)
        self.read_parts()

        self.store = Store(self._table("replies"), self._table("scores"), self.save)
        self.probes: ChainMap[str, Probing] = self._table("probes")
        self.halves: ChainMap[str, Cosines] = self._table("halves")
        self.pairs: ChainMap[str, list[float | None]] = self._table("pairs")
        self.influences: ChainMap[str, list[Influence]] = self._table("influences")

    @classmethod
    def of_run(cls, run: Run) -> Self:
        """It also reads the answers of the grid's other runs."""
        cache = cls(run.path, run.identity.id, run.identity.require_current)
        for other in _of_the_same_grid(run):
            cache._borrowed.replies.update(other.replies)
            cache._borrowed.scores.update(other.scores)
        return cache

    def expect(self, answers: int) -> None:
        self._new.expected_answers = answers

    def note_swept(self, group: str) -> None:
        self._new.swept.append(group)
        self.swept.add(group)
        self.save()

    def save(self) -> None:
        self._write(self._part, self._new)

    def read_parts(self) -> None:
        """Take in what other workers have saved, and what any stopped ones left."""
        for path in sorted(self._part.parent.glob("*.json")):
            if path != self._part:
                self._read(path)

    def merge(self) -> None:
        """Put all results into the one file."""
        self._known.take_results_of(self._new)
        self._write(self._folder / COMPARISON_CACHE, self._known)
        for path in {*self._read_times, self._part} - {self._folder / COMPARISON_CACHE}:
            path.unlink(missing_ok=True)
        with suppress(OSError):
            self._part.parent.rmdir()

    def _table(self, name: str) -> ChainMap[str, Any]:
        return ChainMap(*(getattr(file, name) for file in (self._new, self._known, self._borrowed)))

    def _read(self, path: Path) -> None:
        with unless_gone():
            changed = path.stat().st_mtime_ns
            if self._read_times.get(path) == changed:
                return
            self._read_times[path] = changed
            try:
                stored = _decoded(path, self._new.run)
            except ValueError:
                log.warning("%s is damaged, so its work is done again.", path)
                return
            self._known.take_results_of(stored)
            self.swept.update(stored.swept)

    def _write(self, path: Path, content: _CacheFile) -> None:
        self._require_current()
        with atomic_write(path) as file:
            file.write(msgspec.json.encode(content))


def _decoded(path: Path, owner: str | None) -> _CacheFile:
    """Return the file's results, or none if they are of another owner or format."""
    values = msgspec.json.decode(path.read_bytes(), type=dict)
    stored = msgspec.convert(upgrade.comparison_cache(values), _CacheFile)
    return stored if (stored.format, stored.run) == (FORMAT, owner) else _CacheFile(owner)


def _of_the_same_grid(run: Run) -> Iterator[_CacheFile]:
    """Yield the caches of the grid's other runs on the same model. An answer's key has all else that decides it."""
    folder = run.path.resolve()
    model = (run.manifest.model_fingerprint, run.manifest.dtype)
    if not (folder.parent / GRID).exists() or not run.manifest.model_fingerprint:
        return
    for path in sorted(folder.parent.glob(f"*/{COMPARISON_CACHE}")):
        with suppress(OSError, ValueError):
            other = Run.open(path.parent)
            if path.parent != folder and (other.manifest.model_fingerprint, other.manifest.dtype) == model:
                yield _decoded(path, other.identity.id)
