"""`corpus.parquet`: every row that was read, in sample order, with its length in tokens."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from jobs.corpus import Row, select
from jobs.run.arrow_files import arrow_reader, arrow_writer
from steering.errors import InputError

NAME = "corpus.parquet"
Encoder = Callable[[list[str]], list[list[int]]]


def digest(rows: Sequence[Row]) -> str:
    """The same for the same rows, whatever their order or file format."""
    return hashlib.sha256("".join(sorted(row.id for row in rows)).encode()).hexdigest()[:32]


def table(rows: Sequence[Row], seed: int, encode: Encoder) -> pa.Table:
    """The lengths let any command tell, with no tokenizer, which sentences are skipped and how much work is left."""
    ids, texts, labels = map(list, zip(*select(rows, seed=seed, limit=None, max_chars=None), strict=True))
    tokens = [len(token_ids) for at in range(0, len(texts), 1024) for token_ids in encode(texts[at : at + 1024])]
    return pa.table({"id": ids, "text": texts, "label": labels, "tokens": tokens})


def write(folder: Path, rows: Sequence[Row], seed: int, encode: Encoder) -> None:
    with arrow_writer(folder / NAME) as file:
        pq.write_table(table(rows, seed, encode), file)


def read(folder: Path) -> pa.Table:
    try:
        with arrow_reader(folder / NAME) as file:
            return pq.ParquetFile(file).read()
    except (FileNotFoundError, pa.ArrowInvalid) as error:
        raise InputError(
            f"{folder / NAME} is missing or torn. Unless the run is only just starting, give the command that began "
            "it again, with its DATA."
        ) from error


def is_whole(folder: Path) -> bool:
    try:
        with arrow_reader(folder / NAME) as file:
            pq.read_metadata(file)
    except (FileNotFoundError, pa.ArrowInvalid):
        return False
    return True
