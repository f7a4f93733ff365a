"""`compare-cache.json`: the slow results so far, each under a digest of what decides it. It is safe to delete."""

import logging
from collections import ChainMap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypedDict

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
    def __init__(self, run: Run) -> None:
        self._path, self._identity = run.path / COMPARISON_CACHE, run.identity
        self.halves: dict[str, Cosines] = {}
        self.store = Store(save=self.save)
        self.probes: dict[str, Probing] = {}
        self.pairs: dict[str, list[float | None]] = {}
        self.influences: dict[str, list[Influence]] = {}
        try:
            if stored := _read(run):
                self.store = Store(stored.replies, stored.scores, self.save)
                self.probes, self.halves, self.pairs = stored.probes, stored.halves, stored.pairs
                self.influences = stored.influences
        except FileNotFoundError:
            pass
        except ValueError:
            log.warning("%s is damaged, so its work is done again.", self._path)
        self._replies, self._scores = self.store.replies, self.store.scores
        others = list(_of_the_same_grid(run))
        self.store.replies = ChainMap(self._replies, {key: x for own in others for key, x in own.replies.items()})
        self.store.scores = ChainMap(self._scores, {key: x for own in others for key, x in own.scores.items()})

    def save(self) -> None:
        self._identity.require_current()
        with atomic_write(self._path) as file:
            replies, scores = dict(self._replies), dict(self._scores)
            content = _File(
                FORMAT, replies, self.probes, self.halves, self._identity.id, self.pairs, scores, self.influences
            )
            file.write(msgspec.json.encode(content))


def _read(run: Run) -> _File | None:
    values = msgspec.json.decode((run.path / COMPARISON_CACHE).read_bytes(), type=dict)
    stored = msgspec.convert(upgrade.comparison_cache(values), _File)
    return stored if (stored.format, stored.run) == (FORMAT, run.identity.id) else None


def _of_the_same_grid(run: Run) -> Iterator[_File]:
    """The caches of the grid's other runs on the same model. An answer's key has all else that decides it."""
    folder, own = run.path.resolve(), run.manifest
    for path in sorted(folder.parent.glob(f"*/{COMPARISON_CACHE}")) if (folder.parent / GRID).exists() else ():
        with suppress(OSError, ValueError):
            other = Run.open(path.parent)
            is_alike = (other.manifest.model_fingerprint, other.manifest.dtype) == (own.model_fingerprint, own.dtype)
            if is_alike and own.model_fingerprint and path.parent != folder and (stored := _read(other)):
                yield stored
