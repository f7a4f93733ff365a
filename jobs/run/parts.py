"""A table kept as many Parquet files, which any number of workers may add to, read and merge at once."""

import gc
import hashlib
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from jobs.run.part_files import Gone, Spans, groups_of, opened, paths_of, spans_of, write

MERGED_BYTES = 512 << 20  # a merged file's size, and so the spare room that a merge needs


class Outcome(NamedTuple):
    """What is known of an id without reading its vector. Activations have only the defaults."""

    loss: float = 0.0
    steps: int = 0
    exact: bool = False


class Parts:
    """An id may be stored twice, by a retry or a job started twice. Readers see its row with the lowest loss."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.outcomes: dict[str, Outcome] = {}
        self.spans: Spans = {}
        self.paths: set[str] = set()  # the ways that its workers took through the model
        self._counted: set[Path] = set()
        self._repeated: set[str] = set()

    def add(self, rows: pa.Table, spans: Spans, paths: Iterable[str] = ()) -> None:
        write(self.folder / f"{uuid.uuid4().hex}.parquet", [rows], spans, paths)

    def refresh(self) -> dict[str, Outcome]:
        """Bring `outcomes` and `spans` up to date. As long as no file has gone, only new ones are opened."""
        is_stale = False
        while True:
            files = self._files()
            if is_stale or self._counted - files:  # merged or torn, and only counting again tells which
                self.outcomes, self._counted, self._repeated, is_stale = {}, set(), set(), False
            try:
                with _collector_paused():
                    for path in sorted(files - self._counted):
                        self._count(path)
            except Gone:
                is_stale = True
            if not is_stale and self._counted == self._files():  # a listing during a merge may have missed a file
                return self.outcomes

    def rows(self, ids: Iterable[str]) -> Iterator[pa.Table]:
        """The best row of each of these ids, which are in `outcomes`, a few megabytes at a time."""
        wanted, done = {key: self.outcomes[key] for key in ids}, set[Path]()
        while wanted and (new := self._files() - done):
            for path in sorted(new):
                done.add(path)
                with suppress(Gone):  # if it was merged, the next listing has its rows
                    yield from _take(path, wanted)

    def merge(self) -> None:
        """Leave each id once, in few files.

        A file is deleted only after one that holds all of its ids is on disk. So a crash, or a second merge at the
        same time, leaves at worst repeats, which the next round takes out.
        """
        is_bundled = False  # only once, since other workers may add files faster than they can be merged
        while True:
            with suppress(Gone, FileNotFoundError):
                self.refresh()
                files = sorted(self._counted)
                if self._repeated:
                    sources, wanted = [path for path in files if self._has_repeats(path)], dict(self.outcomes)
                    self._replace(sources, (rows for path in sources for rows in _take(path, wanted)))
                    self._repeated = set()
                elif is_bundled:
                    return
                else:
                    for sources in _bundles(files):
                        self._replace(sources, (rows for path in sources for rows in groups_of(path)))
                    is_bundled = True

    def _replace(self, sources: Sequence[Path], rows: Iterable[pa.Table]) -> None:
        name = hashlib.sha256(" ".join(path.name for path in sources).encode()).hexdigest()[:32]
        write(target := self.folder / f"{name}.parquet", rows, self.spans, self.paths)
        for path in sources:
            path.unlink(missing_ok=True)
        self._counted = self._counted.difference(sources) | {target}

    def _files(self) -> set[Path]:
        return set(self.folder.glob("*.parquet"))

    def _has_repeats(self, path: Path) -> bool:
        with opened(path) as file:
            return not self._repeated.isdisjoint(file.read(["id"])["id"].to_pylist())

    def _count(self, path: Path) -> None:
        with opened(path) as file:
            names = [name for name in Outcome._fields if name in file.schema_arrow.names]
            for index in range(file.num_row_groups):
                group = file.read_row_group(index, ["id", *names], use_threads=False)
                keys, *values = (column.to_numpy().tolist() for column in group.columns)
                outcomes = map(Outcome._make, zip(*values, strict=True)) if values else repeat(Outcome())
                for key, outcome in zip(keys, outcomes, strict=False):
                    if other := self.outcomes.get(key):
                        self._repeated.add(key)
                        outcome = min(outcome, other)._replace(steps=max(outcome.steps, other.steps))
                    self.outcomes[key] = outcome
            self.paths.update(paths_of(file))
            for worker, span in spans_of(file).items():
                self.spans[worker] = max(span, self.spans.get(worker, span))
        self._counted.add(path)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Half a million new tuples would set it off again and again, each time through all of torch's objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _take(path: Path, wanted: dict[str, Outcome]) -> Iterator[pa.Table]:
    """The file's rows that are as good as `wanted` asks. Their ids leave `wanted`."""
    for group in groups_of(path):
        is_scored = "loss" in group.column_names
        losses = group["loss"].to_pylist() if is_scored else [0.0] * len(group)
        taken = {
            row: wanted.pop(key).steps
            for row, (key, loss) in enumerate(zip(group["id"].to_pylist(), losses, strict=True))
            if key in wanted and loss <= wanted[key].loss
        }
        if not taken:
            continue
        group = group.take(list(taken))
        if is_scored:  # a longer retry that did no better still counts as tried
            steps = pa.array(taken.values(), group["steps"].type)
            group = group.set_column(group.column_names.index("steps"), "steps", steps)
        yield group


def _bundles(files: Sequence[Path]) -> list[list[Path]]:
    """The small files, in sets that are worth merging."""
    bundles: list[list[Path]] = [[]]
    room = MERGED_BYTES
    for path in files:
        if (size := path.stat().st_size) < MERGED_BYTES // 2:
            if size > room:
                bundles.append([])
                room = MERGED_BYTES
            bundles[-1].append(path)
            room -= size
    return [bundle for bundle in bundles if len(bundle) > 1]
