"""`sentences/` and `activations/`: a table of vectors, which any number of workers may add to, read and merge at once.

It is a folder of Parquet files. Each file is written whole, read with checksums, and set aside if it is torn. Its
footer has an index of its rows, and points to sums of its vectors, from which style vectors come without reading rows.
"""

import errno
import gc
import hashlib
import json
import time
import uuid
import zlib
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy

from jobs.run import upgrade
from jobs.run.files import Gone, Identity, arrow_reader, arrow_writer, is_gone, set_aside, unless_gone
from jobs.run.long_texts import text_id
from steering.errors import InputError

if TYPE_CHECKING:
    from steering.vector import LabelledVector

# Reading a file's rows is as good as its sums if the file is small, or has very many classes.
FEWEST_BYTES = 1 << 20
FEWEST_ROWS_FOR_A_SUM = 4

GROUP_BYTES = 1 << 20  # of a row group, which is what a reader or a merge holds at a time
Spans = dict[str, tuple[float, float]]  # by worker, when it began and when it last saved

ACTIVATION_COLUMNS = pa.schema({"id": pa.string()})  # each table has `vector` as well
SENTENCE_COLUMNS = pa.schema(
    {
        "id": pa.string(),
        "text": pa.string(),
        "label": pa.string(),
        "token_ids": pa.list_(pa.int32()),
        "loss": pa.float32(),
        "steps": pa.int32(),
        "exact": pa.bool_(),
    }
)

LARGE_BYTES = 8 << 20  # a file of this size is not merged
MERGED_BYTES = 64 << 20  # the most for a merged file, and so the spare room that a merge needs
STALE_LISTING_SECONDS = 120  # NFS may list a deleted file for a minute


class Group(NamedTuple):
    """The rows of one class that are on one side of the loss filter, and in one half of the run."""

    label: str
    kept: bool
    half: int


Grouping = Callable[[pa.Table], list[Group]]  # gives each row's


def half_of(key: str) -> int:
    """The sentences of one text are in one half, so that the halves are independent."""
    return zlib.crc32(text_id(key).encode()) & 1


class GroupSums:
    """Adds up a file's vectors by group, as its rows are written."""

    def __init__(self) -> None:
        self._sums: dict[Group, np.ndarray] = {}
        self._groups: list[Group] = []

    def add(self, groups: Sequence[Group], vectors: np.ndarray) -> None:
        self._groups += groups
        for group, vector in zip(groups, vectors, strict=True):
            if group not in self._sums:
                self._sums[group] = np.zeros(vector.shape)
            self._sums[group] += vector

    def to_bytes(self) -> bytes:
        """A safetensors file, or nothing where sums would not pay."""
        rows, places = len(self._groups), {group: place for place, group in enumerate(self._sums)}
        if not rows or rows < FEWEST_ROWS_FOR_A_SUM * len(places):
            return b""
        sums = np.array(list(self._sums.values()))  # in fp64, so that a mean does not depend on where its files end
        groups = np.array([places[group] for group in self._groups], np.int32)
        tensors: dict[str, np.ndarray] = {"sums": sums, "counts": np.bincount(groups), "groups": groups}
        is_small = 4 * rows * sums[0].size < FEWEST_BYTES
        return b"" if is_small else safetensors.numpy.save(tensors, {"groups": json.dumps(list(places))})


def sums_in(data: bytes) -> Iterator[tuple[list[int], np.ndarray]]:
    """For each group whose sum is finite, its rows' places in the file, and that sum."""
    tensors, members = safetensors.numpy.load(data), defaultdict(list)
    for place, group in enumerate(tensors["groups"].tolist()):
        members[group].append(place)
    return ((members[group], total) for group, total in enumerate(tensors["sums"]) if np.isfinite(total).all())


class SentenceOutcome(NamedTuple):
    """What is known of an id without reading its vector. Activations have only the defaults."""

    loss: float = 0.0
    steps: int = 0
    exact: bool = False


class TableFile:
    def __init__(self, raw: pa.NativeFile) -> None:
        self._raw, self._file = raw, pq.ParquetFile(raw, page_checksum_verification=True)
        self._footer = upgrade.footer(self._file)
        self.run_id = self._footer[b"run"].decode()
        self.spans: Spans = {worker: (began, saved) for worker, (began, saved) in self._json(b"spans").items()}
        self.paths: list[str] = self._json(b"paths")

    @cached_property
    def index(self) -> list[tuple[str, SentenceOutcome]]:
        """Each row's id and outcome."""
        return _index_of(json.loads(_verified(self._footer[b"index"], self._json(b"index_crc"))))

    def row_groups(self) -> list[range]:
        """The places of each one's rows."""
        sizes = (self._file.metadata.row_group(number).num_rows for number in range(self._file.num_row_groups))
        return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]

    def read(self, row_group: int) -> pa.Table:
        return self._file.read_row_group(row_group, use_threads=False)

    def sums(self) -> Iterable[tuple[list[int], np.ndarray]]:
        offset, size, crc = self._json(b"sums")
        return sums_in(_verified(self._raw.read_at(size, offset), crc)) if size else []

    def _json(self, key: bytes) -> Any:
        return json.loads(self._footer[key])


@contextmanager
def _opened(path: Path, identity: Identity) -> Iterator[TableFile]:
    try:
        with arrow_reader(path) as raw:
            file = TableFile(raw)
            identity.require_own(path, file.run_id)
            yield file
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        if not is_gone(error):
            if getattr(error, "errno", None) or isinstance(error, MemoryError):  # no fault of the file's
                raise
            set_aside(path)
        raise Gone from error


def _index_of(columns: dict[str, list[Any]]) -> list[tuple[str, SentenceOutcome]]:
    values = [columns[name] for name in SentenceOutcome._fields if name in columns]
    outcomes = (
        map(SentenceOutcome._make, zip(*values, strict=True)) if values else [SentenceOutcome()] * len(columns["id"])
    )
    return list(zip(columns["id"], outcomes, strict=True))


def _write_file(
    path: Path,
    tables: Iterable[pa.Table],
    identity: Identity,
    spans: Spans,
    paths: Iterable[str],
    grouping: Grouping | None,
) -> list[tuple[str, SentenceOutcome]]:
    """Returns the file's index."""
    identity.require_current()
    row_groups, sums = _regrouped(tables), GroupSums()
    first = next(row_groups)
    facts = {"run": identity.id or "", "spans": json.dumps(spans), "paths": json.dumps(sorted(paths))}
    columns: dict[str, list[Any]] = {
        name: [] for name in ("id", *SentenceOutcome._fields) if name in first.column_names
    }
    options = {"use_dictionary": False, "compression": "none", "write_statistics": False, "write_page_checksum": True}
    with arrow_writer(path) as file, pq.ParquetWriter(file, first.schema.with_metadata(facts), **options) as writer:
        for rows in chain([first], row_groups):
            writer.write_table(rows)
            for name, values in columns.items():
                values.extend(rows[name].to_pylist())
            if grouping:
                sums.add(grouping(rows), vector_array(rows))
        index, data = json.dumps(columns, separators=(",", ":")).encode(), sums.to_bytes()
        place = json.dumps([file.tell(), len(data), zlib.crc32(data)])
        file.write(data)
        writer.add_key_value_metadata({"index": index, "index_crc": str(zlib.crc32(index)), "sums": place})
    return _index_of(columns)


def _verified(data: bytes, crc: int) -> bytes:
    if zlib.crc32(data) != crc:
        raise ValueError("these are not the bytes that were written")
    return data


def _regrouped(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """The same rows in groups of about `GROUP_BYTES`."""
    held: list[pa.Table] = []
    size = 0
    for table in tables:
        stride = -(-len(table) * GROUP_BYTES // table.nbytes)
        for piece in (table.slice(start, stride) for start in range(0, len(table), stride)):
            held.append(piece)
            if (size := size + piece.nbytes) >= 0.9 * GROUP_BYTES:
                yield pa.concat_tables(held)
                held, size = [], 0
    if held:
        yield pa.concat_tables(held)


class VectorTable:
    """An id may be stored twice, by a retry or a job started twice. Readers see its row with the lowest loss."""

    def __init__(self, folder: Path, identity: Identity, grouping: Grouping | None = None) -> None:
        self.folder, self._identity, self._grouping = folder, identity, grouping
        self.outcomes: dict[str, SentenceOutcome] = {}
        self.spans: Spans = {}
        self.paths: set[str] = set()  # the ways that its workers took through the model
        self._counted: set[Path] = set()
        self._repeated: set[str] = set()

    def add(self, tables: Iterable[pa.Table], spans: Spans, paths: Sequence[str] = ()) -> None:
        path = self.folder / f"{uuid.uuid4().hex}.parquet"
        self._count(path, _write_file(path, tables, self._identity, spans, paths, self._grouping), spans, paths)

    def refresh(self) -> dict[str, SentenceOutcome]:
        """Bring `outcomes` and `spans` up to date. As long as no file has gone, only new ones are opened."""
        gone_since: dict[Path, float] = {}
        while True:
            files = self._files()
            if self._counted - files:  # merged or torn, and only counting again tells which
                self.outcomes, self._counted, self._repeated = {}, set(), set()
            for path in sorted(files - self._counted):
                try:
                    with _collector_paused(), _opened(path, self._identity) as file:
                        self._count(path, file.index, file.spans, file.paths)
                except Gone as error:
                    if time.monotonic() > gone_since.get(path, float("inf")) + STALE_LISTING_SECONDS:
                        raise OSError(errno.ESTALE, "A listed file cannot be opened", str(path)) from error
                    time.sleep(0.1 if path in gone_since else 0)
                    gone_since.setdefault(path, time.monotonic())
            if self._counted == self._files():  # a listing during a merge may have missed a file
                return self.outcomes

    def rows(self, ids: Iterable[str]) -> Iterator[pa.Table]:
        """The best row of each of these ids, which are in `outcomes`, a megabyte at a time."""
        wanted, done = {key: self.outcomes[key] for key in ids}, set[Path]()
        while wanted and (new := self._files() - done):
            for path in sorted(new):
                done.add(path)
                with unless_gone():  # if it was merged, the next listing has its rows
                    yield from self._take(path, wanted) if wanted else ()

    def sums(self, wanted: Container[str]) -> Iterator[tuple[list[str], np.ndarray]]:
        """The ids and the stored sum of each group whose rows are all wanted, and are the best of their ids."""
        for path in sorted(self._counted):
            with unless_gone(), _opened(path, self._identity) as file:
                for places, total in file.sums():
                    members = [file.index[place] for place in places]
                    if all(key in wanted and own.loss <= self.outcomes[key].loss for key, own in members):
                        yield [key for key, _ in members], total

    def vectors(self, ids: Iterable[str]) -> dict[str, np.ndarray]:
        """The same rows' vectors by id, [layer, hidden], all in memory."""
        tables = (zip(rows["id"].to_pylist(), vector_array(rows).copy(), strict=True) for rows in self.rows(ids))
        return dict(chain.from_iterable(tables))

    def is_large(self) -> bool:
        return sum(self._sizes().values()) >= LARGE_BYTES

    def merge(self) -> None:
        """Leave each id once, and no two small files.

        A file is deleted only after one that holds all of its ids is on disk. So a crash, or a second merge at the
        same time, leaves at worst repeats, which the next round takes out.
        """
        is_bundled = False  # only once, since other workers may add files faster than they can be merged
        while True:
            self.refresh()
            with unless_gone():
                if self._repeated:
                    self._replace([path for path in sorted(self._counted) if self._has_repeats(path)])
                    self._repeated = set()
                elif is_bundled:
                    return
                else:
                    for sources in _bundles(self._sizes()):
                        self._replace(sources)
                    is_bundled = True

    def _replace(self, sources: Sequence[Path]) -> None:
        name = hashlib.sha256(" ".join(path.name for path in sources).encode()).hexdigest()[:32]
        target, wanted = self.folder / f"{name}.parquet", dict(self.outcomes)
        rows = (rows for path in sources for rows in self._take(path, wanted))
        _write_file(target, rows, self._identity, self.spans, self.paths, self._grouping)
        for path in sources:
            with unless_gone():
                path.unlink()
        self._counted = self._counted.difference(sources) | {target}

    def _files(self) -> set[Path]:
        return set(self.folder.glob("*.parquet"))

    def _sizes(self) -> dict[Path, int]:
        sizes = {}
        for path in sorted(self._counted):
            with unless_gone():
                sizes[path] = path.stat().st_size
        return sizes

    def _has_repeats(self, path: Path) -> bool:
        with _opened(path, self._identity) as file:
            return any(key in self._repeated for key, _ in file.index)

    def _count(
        self, path: Path, index: Iterable[tuple[str, SentenceOutcome]], spans: Spans, paths: Iterable[str]
    ) -> None:
        for key, outcome in index:
            if other := self.outcomes.get(key):
                self._repeated.add(key)
                outcome = min(outcome, other)._replace(steps=max(outcome.steps, other.steps))
            self.outcomes[key] = outcome
        for worker, span in spans.items():
            self.spans[worker] = max(span, self.spans.get(worker, span))
        self.paths.update(paths)
        self._counted.add(path)

    def _take(self, path: Path, wanted: dict[str, SentenceOutcome]) -> Iterator[pa.Table]:
        """The file's rows whose loss is no higher than in `wanted`. Their ids are removed from `wanted`."""
        with _opened(path, self._identity) as file:
            for number, places in enumerate(file.row_groups()):
                index = enumerate(file.index[places.start : places.stop])
                taken = {key: row for row, (key, own) in index if key in wanted and own.loss <= wanted[key].loss}
                if not taken:
                    continue
                rows = file.read(number).take(list(taken.values()))
                steps = [wanted.pop(key).steps for key in taken]  # a longer retry that did no better counts as tried
                if "steps" in rows.column_names:
                    rows = rows.set_column(
                        rows.column_names.index("steps"), "steps", pa.array(steps, rows["steps"].type)
                    )
                yield rows


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Half a million new tuples would trigger many garbage collections, each through all of torch's objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _bundles(sizes: dict[Path, int]) -> list[list[Path]]:
    """The small files, in sets that are worth merging."""
    bundles: list[list[Path]] = [[]]
    room = MERGED_BYTES
    for path, size in sizes.items():
        if size < LARGE_BYTES:
            if size > room:
                bundles.append([])
                room = MERGED_BYTES
            bundles[-1].append(path)
            room -= size
    return [bundle for bundle in bundles if len(bundle) > 1]


def as_tables(results: Sequence["LabelledVector"], columns: pa.Schema) -> Iterator[pa.Table]:
    """These attributes of each result, and its vector. A row group at a time, so the vectors are never all copied."""
    stride = max(1, GROUP_BYTES // results[0].vector.nbytes)
    for piece in (results[start : start + stride] for start in range(0, len(results), stride)):
        values = {own.name: pa.array([getattr(result, own.name) for result in piece], own.type) for own in columns}
        yield pa.table({**values, "vector": vector_column(np.stack([result.vector.numpy() for result in piece]))})


def vector_column(vectors: np.ndarray) -> pa.Array:
    _, layers, width = vectors.shape
    values = pa.concat_arrays([pa.array(vectors.ravel())])  # a copy in Arrow's own memory
    return pa.FixedSizeListArray.from_arrays(pa.FixedSizeListArray.from_arrays(values, width), layers)


def vector_array(table: pa.Table) -> np.ndarray:
    """[row, layer, hidden]"""
    layers = table["vector"].combine_chunks().flatten()
    return layers.flatten().to_numpy().reshape(len(table), len(layers) // len(table), -1)
