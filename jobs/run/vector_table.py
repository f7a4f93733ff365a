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


Grouping = Callable[[pa.Table], list[Group]]  # returns the group of each row


def half_of(key: str) -> int:
    """Return 0 or 1. The sentences of one text are in the same half, so that the halves are independent."""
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
        """Return the sums as a safetensors file, or nothing if reading the rows is as quick."""
        row_count = len(self._groups)
        if not row_count or row_count < FEWEST_ROWS_FOR_A_SUM * len(self._sums):
            return b""
        sums = np.array(list(self._sums.values()))  # in fp64, so that a mean does not depend on where its files end
        vector_bytes = 4 * row_count * sums[0].size
        if vector_bytes < FEWEST_BYTES:
            return b""
        group_numbers = {group: number for number, group in enumerate(self._sums)}
        groups = np.array([group_numbers[group] for group in self._groups], np.int32)
        tensors: dict[str, np.ndarray] = {"sums": sums, "counts": np.bincount(groups), "groups": groups}
        return safetensors.numpy.save(tensors, {"groups": json.dumps(list(group_numbers))})


def sums_in(data: bytes) -> Iterator[tuple[list[int], np.ndarray]]:
    """Return the row numbers and the sum of each group whose sum is finite."""
    tensors = safetensors.numpy.load(data)
    members = defaultdict(list)
    for row_number, group in enumerate(tensors["groups"].tolist()):
        members[group].append(row_number)
    return ((members[group], total) for group, total in enumerate(tensors["sums"]) if np.isfinite(total).all())


class SentenceOutcome(NamedTuple):
    """What is known of an id without reading its vector. Activations have only the defaults."""

    loss: float = 0.0
    steps: int = 0
    exact: bool = False


class TableFile:
    def __init__(self, raw: pa.NativeFile) -> None:
        self._raw = raw
        self._file = pq.ParquetFile(raw, page_checksum_verification=True)
        self._footer = upgrade.footer(self._file)
        self.run_id = self._footer[b"run"].decode()
        self.spans: Spans = {worker: (began, saved) for worker, (began, saved) in self._json(b"spans").items()}
        self.paths: list[str] = self._json(b"paths")

    @cached_property
    def index(self) -> list[tuple[str, SentenceOutcome]]:
        """Return each row's id and outcome."""
        data = _verified(self._footer[b"index"], self._json(b"index_crc"))
        return _index_of(json.loads(data))

    def row_groups(self) -> list[range]:
        """Return the row numbers of each row group."""
        sizes = (self._file.metadata.row_group(number).num_rows for number in range(self._file.num_row_groups))
        return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]

    def read(self, row_group: int) -> pa.Table:
        return self._file.read_row_group(row_group, use_threads=False)

    def sums(self) -> Iterable[tuple[list[int], np.ndarray]]:
        offset, size, crc = self._json(b"sums")
        if not size:
            return []
        return sums_in(_verified(self._raw.read_at(size, offset), crc))

    def _json(self, key: bytes) -> Any:
        return json.loads(self._footer[key])


@contextmanager
def _opened(path: Path, identity: Identity) -> Iterator[TableFile]:
    """Open a file of the table. Raise `Gone` if it was deleted, or is torn or another run's and so was set aside."""
    try:
        with arrow_reader(path) as raw:
            file = TableFile(raw)
            identity.require_own(path, file.run_id)
            yield file
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        if not is_gone(error):
            if getattr(error, "errno", None) or isinstance(error, MemoryError):  # the file is not at fault
                raise
            set_aside(path)
        raise Gone from error


def _index_of(columns: dict[str, list[Any]]) -> list[tuple[str, SentenceOutcome]]:
    ids = columns["id"]
    values = [columns[name] for name in SentenceOutcome._fields if name in columns]
    if not values:
        return list(zip(ids, [SentenceOutcome()] * len(ids), strict=True))
    outcomes = map(SentenceOutcome._make, zip(*values, strict=True))
    return list(zip(ids, outcomes, strict=True))


def _write_file(
    path: Path,
    tables: Iterable[pa.Table],
    identity: Identity,
    spans: Spans,
    paths: Iterable[str],
    grouping: Grouping | None,
) -> list[tuple[str, SentenceOutcome]]:
    """Write the rows, then their sums, then a footer with their index. Return that index."""
    identity.require_current()
    row_groups = _regrouped(tables)
    first = next(row_groups)
    metadata = {"run": identity.id or "", "spans": json.dumps(spans), "paths": json.dumps(sorted(paths))}
    schema = first.schema.with_metadata(metadata)
    index_columns: dict[str, list[Any]] = {
        name: [] for name in ("id", *SentenceOutcome._fields) if name in first.column_names
    }
    sums = GroupSums()
    options = {"use_dictionary": False, "compression": "none", "write_statistics": False, "write_page_checksum": True}
    with arrow_writer(path) as file, pq.ParquetWriter(file, schema, **options) as writer:
        for rows in chain([first], row_groups):
            writer.write_table(rows)
            for name, values in index_columns.items():
                values.extend(rows[name].to_pylist())
            if grouping:
                sums.add(grouping(rows), vector_array(rows))

        sums_data = sums.to_bytes()
        sums_location = json.dumps([file.tell(), len(sums_data), zlib.crc32(sums_data)])
        file.write(sums_data)

        index = json.dumps(index_columns, separators=(",", ":")).encode()
        writer.add_key_value_metadata({"index": index, "index_crc": str(zlib.crc32(index)), "sums": sums_location})
    return _index_of(index_columns)


def _verified(data: bytes, crc: int) -> bytes:
    if zlib.crc32(data) != crc:
        raise ValueError("these are not the bytes that were written")
    return data


def _regrouped(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Yield the same rows in groups of about `GROUP_BYTES`."""
    pending: list[pa.Table] = []
    pending_bytes = 0
    for table in tables:
        stride = -(-len(table) * GROUP_BYTES // table.nbytes)  # rounded up
        for start in range(0, len(table), stride):
            piece = table.slice(start, stride)
            pending.append(piece)
            pending_bytes += piece.nbytes
            if pending_bytes >= 0.9 * GROUP_BYTES:
                yield pa.concat_tables(pending)
                pending = []
                pending_bytes = 0
    if pending:
        yield pa.concat_tables(pending)


class VectorTable:
    """An id may be stored twice, by a retry or a job started twice. Readers see its row with the lowest loss."""

    def __init__(self, folder: Path, identity: Identity, grouping: Grouping | None = None) -> None:
        self.folder = folder
        self._identity = identity
        self._grouping = grouping
        self.outcomes: dict[str, SentenceOutcome] = {}
        self.spans: Spans = {}
        self.paths: set[str] = set()  # the ways that its workers took through the model
        self._counted: set[Path] = set()  # the files whose rows are in `outcomes`
        self._repeated: set[str] = set()  # the ids that are stored more than once

    def add(self, tables: Iterable[pa.Table], spans: Spans, paths: Sequence[str] = ()) -> None:
        path = self.folder / f"{uuid.uuid4().hex}.parquet"
        index = _write_file(path, tables, self._identity, spans, paths, self._grouping)
        self._count(path, index, spans, paths)

    def refresh(self) -> dict[str, SentenceOutcome]:
        """Bring `outcomes` and `spans` up to date. As long as no file has gone, only new ones are opened."""
        gone_since: dict[Path, float] = {}
        while True:
            files = self._files()
            if self._counted - files:  # a file was merged or torn, and only counting again tells which
                self.outcomes = {}
                self._counted = set()
                self._repeated = set()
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
        """Yield the best row of each of these ids, a megabyte at a time. All of them must be in `outcomes`."""
        wanted = {key: self.outcomes[key] for key in ids}
        visited: set[Path] = set()
        while wanted:
            unvisited = self._files() - visited
            if not unvisited:
                return
            for path in sorted(unvisited):
                if not wanted:
                    return
                visited.add(path)
                with unless_gone():  # if it was merged, the next listing has its rows
                    yield from self._take(path, wanted)

    def sums(self, wanted: Container[str]) -> Iterator[tuple[list[str], np.ndarray]]:
        """Yield the ids and the stored sum of each group whose rows are all wanted, and are the best of their ids."""
        for path in sorted(self._counted):
            with unless_gone(), _opened(path, self._identity) as file:
                for row_numbers, total in file.sums():
                    members = [file.index[row_number] for row_number in row_numbers]
                    if all(key in wanted and outcome.loss <= self.outcomes[key].loss for key, outcome in members):
                        yield [key for key, _ in members], total

    def vectors(self, ids: Iterable[str]) -> dict[str, np.ndarray]:
        """Return the best vector of each of these ids, [layer, hidden], all in memory."""
        vectors: dict[str, np.ndarray] = {}
        for rows in self.rows(ids):
            vectors.update(zip(rows["id"].to_pylist(), vector_array(rows).copy(), strict=True))
        return vectors

    def is_large(self) -> bool:
        return sum(self._sizes().values()) >= LARGE_BYTES

    def merge(self) -> None:
        """Rewrite the files so that each id is stored once, and small files are bundled.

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
        target = self.folder / f"{name}.parquet"
        wanted = dict(self.outcomes)
        tables = chain.from_iterable(self._take(path, wanted) for path in sources)
        _write_file(target, tables, self._identity, self.spans, self.paths, self._grouping)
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
            earlier = self.outcomes.get(key)
            if earlier:
                self._repeated.add(key)
                most_steps = max(outcome.steps, earlier.steps)
                outcome = min(outcome, earlier)._replace(steps=most_steps)
            self.outcomes[key] = outcome
        for worker, span in spans.items():
            self.spans[worker] = max(span, self.spans.get(worker, span))
        self.paths.update(paths)
        self._counted.add(path)

    def _take(self, path: Path, wanted: dict[str, SentenceOutcome]) -> Iterator[pa.Table]:
        """Yield the file's rows whose loss is no higher than in `wanted`, and remove their ids from `wanted`."""
        with _opened(path, self._identity) as file:
            for row_group, row_numbers in enumerate(file.row_groups()):
                taken = {}
                for row, (key, outcome) in enumerate(file.index[row_numbers.start : row_numbers.stop]):
                    if key in wanted and outcome.loss <= wanted[key].loss:
                        taken[key] = row
                if not taken:
                    continue
                rows = file.read(row_group).take(list(taken.values()))
                steps = [wanted.pop(key).steps for key in taken]  # a longer retry that did no better counts as tried
                if "steps" in rows.column_names:
                    steps_column = pa.array(steps, rows["steps"].type)
                    rows = rows.set_column(rows.column_names.index("steps"), "steps", steps_column)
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
    """Return the small files, in sets that are worth merging."""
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
    """Yield these attributes and the vector of each result, a row group at a time so as not to copy all vectors."""
    stride = max(1, GROUP_BYTES // results[0].vector.nbytes)
    for start in range(0, len(results), stride):
        piece = results[start : start + stride]
        arrays = {}
        for column in columns:
            arrays[column.name] = pa.array([getattr(result, column.name) for result in piece], column.type)
        arrays["vector"] = vector_column(np.stack([result.vector.numpy() for result in piece]))
        yield pa.table(arrays)


def vector_column(vectors: np.ndarray) -> pa.Array:
    _, layers, width = vectors.shape
    values = pa.concat_arrays([pa.array(vectors.ravel())])  # a copy in Arrow's own memory
    return pa.FixedSizeListArray.from_arrays(pa.FixedSizeListArray.from_arrays(values, width), layers)


def vector_array(table: pa.Table) -> np.ndarray:
    """Return the table's vectors, [row, layer, hidden]."""
    layers = table["vector"].combine_chunks().flatten()
    return layers.flatten().to_numpy().reshape(len(table), len(layers) // len(table), -1)
