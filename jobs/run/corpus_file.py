"""`corpus.parquet`: every row that was read, in sample order, with its length in tokens."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jobs.corpus import Row, select
from jobs.corpus.chats import messages_of
from jobs.corpus.corpus import held_out_ids
from jobs.run import upgrade
from jobs.run.files import arrow_reader, arrow_writer, is_gone
from jobs.run.long_texts import cuts_of
from jobs.run.manifest import Manifest
from jobs.wording import printable
from steering.errors import InputError

NAME = "corpus.parquet"
SCHEMA = pa.schema({"id": pa.string(), "text": pa.string(), "label": pa.string(), "tokens": pa.int64()})
# Each of these is there only if some row has a value in it.
OPTIONAL = pa.schema(
    {
        "prompt": pa.string(),
        "pair": pa.string(),
        "model_written": pa.bool_(),
        "prompt_tokens": pa.int64(),
        "refusal": pa.string(),  # where the row is in DATA, and why its prompt cannot be read
        "cuts": pa.string(),  # of a long text, into sentences
        "held_out": pa.bool_(),  # for judging and testing
    }
)
_EMPTY = pa.scalar("", pa.large_string())

if TYPE_CHECKING:
    from steering.model.language_model import LanguageModel
    from steering.model.sentences import Sentence


def table(rows: Sequence[Row], manifest: Manifest, lm: "LanguageModel | None", places: Mapping[str, str]) -> pa.Table:
    """The lengths let any command tell, with no tokenizer, which sentences are skipped and how much work is left.

    Without a model, every text counts as one token.
    """
    held_out = held_out_ids(rows, manifest.hold_out, manifest.max_chars)
    # The held-out rows come last, so that the classes take turns among the others.
    in_order = partial(select, seed=manifest.seed, limit=None, max_chars=None)
    ordered = in_order([row for row in rows if row.id not in held_out])
    ordered += in_order([row for row in rows if row.id in held_out])
    columns = {name: [getattr(row, name) for row in ordered] for name in Row._fields}
    columns |= _measured(lm, ordered, manifest, places) if lm else {"tokens": [1] * len(ordered)}
    columns["held_out"] = [row.id in held_out for row in ordered]
    fields = [*SCHEMA, *(field for field in OPTIONAL if any(columns.get(field.name, ())))]
    return pa.table({field.name: columns[field.name] for field in fields}, pa.schema(fields))


def with_rows(content: pa.Table, added: Sequence[Row], manifest: Manifest, lm: "LanguageModel") -> pa.Table:
    refused = content.select(["id", "refusal"]).to_pylist() if "refusal" in content.column_names else []
    places = {row["id"]: row["refusal"].partition(". ")[0] for row in refused}
    return table([*rows_in(content), *added], manifest, lm, places)


def with_cuts(content: pa.Table, long_texts: pa.Table, lm: "LanguageModel") -> pa.Table:
    """Return the corpus with these of its rows cut into sentences."""
    cuts = cuts_of(lm, long_texts["text"].to_pylist(), long_texts["tokens"].to_pylist())
    new = dict(zip(long_texts["id"].to_pylist(), cuts, strict=True))
    columns = {name: content[name] for name in content.column_names}
    earlier = columns["cuts"].to_pylist() if "cuts" in columns else [""] * len(content)
    columns["cuts"] = [new.get(key, old) for key, old in zip(content["id"].to_pylist(), earlier, strict=True)]
    return pa.table({name: columns[name] for name in (*SCHEMA.names, *OPTIONAL.names) if name in columns})


def rows_in(content: pa.Table) -> list[Row]:
    names = [name for name in Row._fields if name in content.column_names]
    return [Row(**row) for row in content.select(names).to_pylist()]


def _measured(
    lm: "LanguageModel", rows: Sequence[Row], manifest: Manifest, places: Mapping[str, str]
) -> dict[str, list[Any]]:
    from steering.model.chat import RefusedChat
    from steering.model.sentences import start_of

    texts, sizes, faults = [row.text for row in rows], {}, {}
    for prompt in {row.prompt for row in rows if row.prompt}:
        try:
            sizes[prompt] = len(start_of(lm, messages_of(prompt), manifest.start_ids))
        except RefusedChat as fault:
            faults[prompt] = fault
    lengths = [len(ids) for at in range(0, len(texts), 1024) for ids in lm.encode(texts[at : at + 1024])]
    return {
        "tokens": lengths,
        "prompt_tokens": [sizes.get(row.prompt, 0) for row in rows],
        "refusal": [
            f"{places.get(row.id, 'A model-written row')}. {faults[row.prompt]}" if row.prompt in faults else ""
            for row in rows
        ],
    }


def write(folder: Path, manifest: Manifest, content: pa.Table, *, first_wins: bool = False) -> None:
    with arrow_writer(folder / NAME, first_wins=first_wins) as file:
        pq.write_table(content.replace_schema_metadata({"checksum": _checksum(content, manifest)}), file)


def read(folder: Path, manifest: Manifest) -> pa.Table:
    if (content := read_if_whole(folder, manifest)) is None:
        raise damaged(folder, manifest)
    return content


def read_if_whole(folder: Path, manifest: Manifest) -> pa.Table | None:
    try:
        with arrow_reader(folder / NAME) as file:
            content = pq.ParquetFile(file).read()
        content.validate(full=True)
        return content.replace_schema_metadata() if _is_as_written(content, manifest) else None
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        if isinstance(error, MemoryError) or (getattr(error, "errno", None) and not is_gone(error)):
            raise  # no fault of the file's
        return None


def damaged(folder: Path, manifest: Manifest) -> InputError:
    return InputError(
        f"{folder / NAME} is missing or damaged. Unless the run is only just starting, give the command that began it "
        f"again, with its DATA ({printable(' '.join(manifest.sources)) or 'none'}). That mends it, and loses nothing."
    )


def _is_as_written(content: pa.Table, manifest: Manifest) -> bool:
    expected = pa.schema([*SCHEMA, *(own for own in OPTIONAL if own.name in content.column_names)])
    if content.schema.remove_metadata() != expected or any(column.null_count for column in content.columns):
        return False
    if checksum := (content.schema.metadata or {}).get(b"checksum"):
        return checksum == _checksum(content, manifest).encode()
    return upgrade.is_whole_without_checksum(manifest, content)


def _checksum(content: pa.Table, manifest: Manifest) -> str:
    """Of the run's id and the decoded values, so that it covers Parquet's own structures too."""
    whole = hashlib.sha256(f"{manifest.id}".encode())
    for column in content.columns:
        values = column.cast(pa.large_string()).combine_chunks()
        whole.update(pc.binary_length(values).to_numpy())
        whole.update(pc.binary_join(pa.LargeListArray.from_arrays([0, len(values)], values), _EMPTY)[0].as_buffer())
    return whole.hexdigest()[:32]


def sentences_of(rows: pa.Table, lm: "LanguageModel", start_ids: Sequence[int]) -> Iterator["Sentence"]:
    """A run's sentences, tokenised a few at a time. It has left out its long prompts, so no limit applies again."""
    from steering.model.sentences import tokenised

    found = (row for chunk in rows.to_batches(1024) for row in chunk.to_pylist())
    fields = ((r["id"], r["text"], r["label"], messages_of(r.get("prompt", "")), r.get("before")) for r in found)
    return tokenised(lm, fields, start_ids, math.inf)
