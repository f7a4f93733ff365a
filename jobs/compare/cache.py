"""`compare-cache.json` holds the slow results so far, each keyed by a digest of its inputs. It is safe to delete.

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
from jobs.run.workload import ComparisonSize
from jobs.settings.grid import GRID
from steering.evaluation.answering import Store
from steering.files import atomic_write
from steering.progress import WorkMeter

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
    # For the time left: the whole comparison's size, and this worker's work and seconds so far.
    expected_answers: int = 0
    expected_work: float = 0.0
    work: float = 0.0
    seconds: float = 0.0

    def take_results_of(self, other: "_CacheFile") -> None:
        for name in TABLES:
            getattr(self, name).update(getattr(other, name))


class ComparisonCache:
    def __init__(self, folder: Path, owner: str | None, require_current: Callable[[], None] = lambda: None) -> None:
        """`owner` identifies the run, or the model if there is no run. Results of another owner are ignored."""
        self._folder = folder
        self._require_current = require_current
        self._part = folder / COMPARISON_PARTS / f"{uuid.uuid4().hex}.json"
        self._new = _CacheFile(owner)
        self._known = _CacheFile(owner)
        self._borrowed = _CacheFile(owner)  # from other runs, and not stored again
        self._modified_at: dict[Path, int] = {}  # of each file, when it was last read
        self._work_of_others: dict[Path, float] = {}
        self.meter = WorkMeter()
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
        """Return the run's cache, which also reads the answers of the other runs of its grid."""
        cache = cls(run.path, run.identity.id, run.identity.require_current)
        for other in _sibling_caches(run):
            cache._borrowed.replies.update(other.replies)
            cache._borrowed.scores.update(other.scores)
        return cache

    @property
    def work_done(self) -> float:
        """The work of all workers whose results are known."""
        return self.meter.done + sum(self._work_of_others.values())

    def expect(self, size: ComparisonSize) -> None:
        self._new.expected_answers = size.answers
        self._new.expected_work = size.work

    def note_swept(self, group: str) -> None:
        self._new.swept.append(group)
        self.swept.add(group)
        self.save()

    def save(self) -> None:
        self._new.work = self.meter.done
        self._new.seconds = self.meter.seconds
        self._write(self._part, self._new)

    def read_parts(self) -> None:
        """Read the results that other workers have saved, including workers that have stopped."""
        for path in sorted(self._part.parent.glob("*.json")):
            if path != self._part:
                self._read(path)

    def merge(self) -> None:
        """Write all results to `compare-cache.json`, and delete the workers' files that were read."""
        merged_file = self._folder / COMPARISON_CACHE
        self._known.take_results_of(self._new)
        self._write(merged_file, self._known)
        for path in {*self._modified_at, self._part} - {merged_file}:
            path.unlink(missing_ok=True)
        with suppress(OSError):
            self._part.parent.rmdir()

    def _table(self, name: str) -> ChainMap[str, Any]:
        return ChainMap(*(getattr(file, name) for file in (self._new, self._known, self._borrowed)))

    def _read(self, path: Path) -> None:
        with unless_gone():
            modified_at = path.stat().st_mtime_ns
            if self._modified_at.get(path) == modified_at:
                return
            self._modified_at[path] = modified_at
            try:
                stored = _read_cache_file(path, self._new.run)
            except ValueError:
                log.warning("%s is damaged, so its work is done again.", path)
                return
            self._known.take_results_of(stored)
            self._work_of_others[path] = stored.work
            self.swept.update(stored.swept)

    def _write(self, path: Path, content: _CacheFile) -> None:
        self._require_current()
        with atomic_write(path) as file:
            file.write(msgspec.json.encode(content))


def _read_cache_file(path: Path, owner: str | None) -> _CacheFile:
    """Return the file's results, or none if they are of another owner or format."""
    values = msgspec.json.decode(path.read_bytes(), type=dict)
    stored = msgspec.convert(upgrade.comparison_cache(values), _CacheFile)
    if stored.format != FORMAT or stored.run != owner:
        return _CacheFile(owner)
    return stored


def _sibling_caches(run: Run) -> Iterator[_CacheFile]:
    """Yield the caches of the grid's other runs on the same model. An answer's key covers all its other inputs."""
    folder = run.path.resolve()
    model = (run.manifest.model_fingerprint, run.manifest.dtype)
    if not (folder.parent / GRID).exists() or not run.manifest.model_fingerprint:
        return
    for path in sorted(folder.parent.glob(f"*/{COMPARISON_CACHE}")):
        with suppress(OSError, ValueError):
            other = Run.open(path.parent)
            if path.parent != folder and (other.manifest.model_fingerprint, other.manifest.dtype) == model:
                yield _read_cache_file(path, other.identity.id)
