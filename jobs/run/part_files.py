"""One Parquet file of a table: written whole, read with checksums, and set aside if torn."""

import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from jobs.run.arrow_files import arrow_reader, arrow_writer

log = logging.getLogger(__name__)

GROUP_BYTES = 4 << 20  # the most that a reader or a merge holds at a time
Spans = dict[str, tuple[float, float]]  # by worker, when it began and when it last saved


class Gone(Exception):
    """A listed file was merged away or set aside."""


@contextmanager
def opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with arrow_reader(path) as raw:
            yield pq.ParquetFile(raw, page_checksum_verification=True)
    except (pa.ArrowInvalid, OSError) as error:
        if path.exists():
            if getattr(error, "errno", None):  # the file system's fault, not the file's
                raise
            set_aside(path)
        raise Gone from error


def groups_of(path: Path) -> Iterator[pa.Table]:
    with opened(path) as file:
        for index in range(file.num_row_groups):
            yield file.read_row_group(index, use_threads=False)


def spans_of(file: pq.ParquetFile) -> Spans:
    spans = json.loads((file.schema_arrow.metadata or {}).get(b"spans", b"{}"))
    return {worker: (began, saved) for worker, (began, saved) in spans.items()}


def paths_of(file: pq.ParquetFile) -> list[str]:
    return json.loads((file.schema_arrow.metadata or {}).get(b"paths", b"[]"))


def set_aside(path: Path) -> None:
    """Move a torn file to RUN/torn, where no reader looks."""
    target = path.parent.parent / "torn" / f"{path.parent.name}-{path.name}.torn"
    target.parent.mkdir(exist_ok=True)
    with suppress(FileNotFoundError):
        path.replace(target)
    log.warning("%s is torn and was moved to %s. Resuming the run does its work again.", path, target)


def write(path: Path, tables: Iterable[pa.Table], spans: Spans, paths: Iterable[str]) -> None:
    groups = _regrouped(tables)
    first = next(groups)
    schema = first.schema.with_metadata({"spans": json.dumps(spans), "paths": json.dumps(sorted(paths))})
    with (
        arrow_writer(path) as file,
        pq.ParquetWriter(file, schema, use_dictionary=False, compression="none", write_page_checksum=True) as writer,
    ):
        writer.write_table(first)
        for group in groups:
            writer.write_table(group)


def _regrouped(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """The same rows in groups of about `GROUP_BYTES`."""
    held: list[pa.Table] = []
    size = 0
    for table in tables:
        stride = max(1, len(table) * GROUP_BYTES // table.nbytes)
        for start in range(0, len(table), stride):
            piece = table.slice(start, stride)
            if held and size + piece.nbytes > GROUP_BYTES:
                yield pa.concat_tables(held)
                held, size = [], 0
            held.append(piece)
            size += piece.nbytes
    if held:
        yield pa.concat_tables(held)
