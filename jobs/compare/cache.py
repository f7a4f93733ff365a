"""`compare-cache.json`: the slow results so far, each under a digest of what decides it. It is safe to delete."""

import logging
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypedDict

import msgspec

from jobs.compare.comparison import Influence, LayerProbe, RocCurve
from jobs.run import upgrade
from jobs.run.folder import COMPARISON_CACHE, GRID, Run
from steering.evaluation.answering import Store
from steering.files import atomic_write

log = logging.getLogger(__name__)

FORMAT = 1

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
class _File:
    format: int
    replies: dict[str, _Reply]
    probes: dict[str, Probing]
    halves: dict[str, Cosines]
    run: str | None
    pairs: dict[str, list[float | None]]
    scores: dict[str, list[float]] = field(default_factory=dict)
    influences: dict[str, list[Influence]] = field(default_factory=dict)


class ComparisonCache:
    def __init__(self, folder: Path, owner: str | None, require_current: Callable[[], None] = lambda: None) -> None:
        """`owner` names the run, or with no run the model. Another's results are not read."""
        self._path = folder / COMPARISON_CACHE
        self._require_current = require_current
        self._file = _File(FORMAT, replies={}, probes={}, halves={}, run=owner, pairs={})
        try:
            self._file = _read(folder, owner) or self._file
        except FileNotFoundError:
            pass
        except ValueError:
            log.warning("%s is damaged, so its work is done again.", self._path)
        self.store = Store(self._file.replies, self._file.scores, self.save)
        self.probes = self._file.probes
        self.halves = self._file.halves
        self.pairs = self._file.pairs
        self.influences = self._file.influences

    @classmethod
    def of_run(cls, run: Run) -> Self:
        """It also reads the answers of the grid's other runs."""
        cache = cls(run.path, run.identity.id, run.identity.require_current)
        others = list(_of_the_same_grid(run))
        replies = {key: reply for other in others for key, reply in other.replies.items()}
        scores = {key: score for other in others for key, score in other.scores.items()}
        cache.store.replies = ChainMap(cache.store.replies, replies)
        cache.store.scores = ChainMap(cache.store.scores, scores)
        return cache

    def save(self) -> None:
        self._require_current()
        with atomic_write(self._path) as file:
            file.write(msgspec.json.encode(self._file))


def _read(folder: Path, owner: str | None) -> _File | None:
    values = msgspec.json.decode((folder / COMPARISON_CACHE).read_bytes(), type=dict)
    stored = msgspec.convert(upgrade.comparison_cache(values), _File)
    return stored if (stored.format, stored.run) == (FORMAT, owner) else None


def _of_the_same_grid(run: Run) -> Iterator[_File]:
    """The caches of the grid's other runs on the same model. An answer's key has all else that decides it."""
    folder, own = run.path.resolve(), run.manifest
    for path in sorted(folder.parent.glob(f"*/{COMPARISON_CACHE}")) if (folder.parent / GRID).exists() else ():
        with suppress(OSError, ValueError):
            other = Run.open(path.parent)
            is_alike = (other.manifest.model_fingerprint, other.manifest.dtype) == (own.model_fingerprint, own.dtype)
            if is_alike and own.model_fingerprint and path.parent != folder:
                yield from filter(None, [_read(other.path, other.identity.id)])
