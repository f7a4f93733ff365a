"""Parquet files, and the Arrow tables behind Hugging Face data sets."""

import json
from collections.abc import Callable, Iterable

import pyarrow as pa
import pyarrow.parquet as pq

from jobs.corpus import limits
from jobs.corpus.options import Options
from jobs.corpus.readers import columns
from jobs.corpus.source import Source
from jobs.wording import cause
from steering.errors import InputError

BATCH_ROWS = 256

Batches = Callable[[list[str]], Iterable[pa.RecordBatch | pa.Table]]  # takes the names of the columns to read


def read_parquet(name: str, data: bytes, options: Options, label: str | None) -> Source:
    source = Source(name, ["Parquet"], unit="row", label=label)
    copy = pa.BufferOutputStream()  # Arrow's threads abort the process if they release a Python buffer at exit
    copy.write(data)
    try:
        file = pq.ParquetFile(copy.getvalue())
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        limits.check_size(name, size=sum(group.total_byte_size for group in groups), rows=file.metadata.num_rows)

        def batches(names: list[str]) -> Iterable[pa.RecordBatch]:
            return file.iter_batches(BATCH_ROWS, columns=names)

        return read_arrow(source, file.schema_arrow, batches, options)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{name} is a truncated or damaged Parquet file ({cause(error)}). Fetch it again.") from None


def read_arrow(source: Source, schema: pa.Schema, batches: Batches, options: Options) -> Source:
    layout = columns.choose(source, schema.names, options)
    names = {column: schema.names[column] for column in layout.columns}
    classes = None if layout.label is None else _class_names(schema, names[layout.label])
    if classes:
        source.facts.append("label names from ClassLabel")
    rows = 0
    size = 0
    for batch in batches(list(names.values())):
        size += batch.nbytes  # a dictionary-encoded column can be far larger than its file says
        limits.check_size(source.name, size=size, rows=rows)
        values = {column: batch[name].to_pylist() for column, name in names.items()}
        if classes and layout.label is not None:
            values[layout.label] = [_with_class_names(cell, classes) for cell in values[layout.label]]
        for cells in zip(*values.values(), strict=True):
            rows += 1
            layout.add(source, rows, dict(zip(values, cells, strict=True)))
    return source


def _class_names(schema: pa.Schema, column: str) -> dict[int, str] | None:
    """Read the class names that `datasets` stores in the schema, without importing it, which takes seconds."""
    try:
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return dict(enumerate(feature["names"]))
    except (LookupError, TypeError, ValueError):
        return None


def _with_class_names(cell: object, classes: dict[int, str]) -> object:
    if isinstance(cell, list):
        return [_with_class_names(item, classes) for item in cell]
    return classes.get(cell) if isinstance(cell, int) else cell  # -1 marks an unlabelled row
