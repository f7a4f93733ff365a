"""`corpus.parquet`: every row that was read, in sample order, with its length in tokens."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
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
    """Return the corpus as a table, with each row's length in tokens.

    The lengths let any command tell, with no tokenizer, which sentences are skipped and how much work is left.
    Without a model, every text counts as one token.
    """
    held_out = held_out_ids(rows, manifest.hold_out, manifest.max_chars)
    # The held-out rows come last, so that the classes take turns among the others.
    in_order = partial(select, seed=manifest.seed, limit=None, max_chars=None)
    ordered = in_order([row for row in rows if row.id not in held_out])
    ordered += in_order([row for row in rows if row.id in held_out])

    columns = {}
    for name in Row._fields:
        columns[name] = [getattr(row, name) for row in ordered]
    if lm:
        columns |= _measured(lm, ordered, manifest, places)
    else:
        columns["tokens"] = [1] * len(ordered)
    columns["held_out"] = [row.id in held_out for row in ordered]
    used_optional = [field for field in OPTIONAL if any(columns.get(field.name, ()))]
    fields = [*SCHEMA, *used_optional]
    return pa.table({field.name: columns[field.name] for field in fields}, pa.schema(fields))


def with_rows(content: pa.Table, added: Sequence[Row], manifest: Manifest, lm: "LanguageModel") -> pa.Table:
    refused = content.select(["id", "refusal"]).to_pylist() if "refusal" in content.column_names else []
    places = {row["id"]: row["refusal"].partition(". ")[0] for row in refused}
    return table([*rows_in(content), *added], manifest, lm, places)


def with_cuts(content: pa.Table, long_texts: pa.Table, lm: "LanguageModel") -> pa.Table:
    """Return the corpus with these of its rows cut into sentences."""
    cuts = cuts_of(lm, long_texts["text"].to_pylist(), long_texts["tokens"].to_pylist())
    new_cuts = dict(zip(long_texts["id"].to_pylist(), cuts, strict=True))
    columns = {name: content[name] for name in content.column_names}
    earlier = columns["cuts"].to_pylist() if "cuts" in columns else [""] * len(content)
    columns["cuts"] = [new_cuts.get(key, old) for key, old in zip(content["id"].to_pylist(), earlier, strict=True)]
    return pa.table({name: columns[name] for name in (*SCHEMA.names, *OPTIONAL.names) if name in columns})


def rows_in(content: pa.Table) -> list[Row]:
    names = [name for name in Row._fields if name in content.column_names]
    return [Row(**row) for row in content.select(names).to_pylist()]


def _measured(
    lm: "LanguageModel", rows: Sequence[Row], manifest: Manifest, places: Mapping[str, str]
) -> dict[str, list[Any]]:
    """Return the columns that need the tokenizer."""
    from steering.model.chat import RefusedChat
    from steering.model.sentences import start_context

    prompt_lengths = {}
    faults = {}
    for prompt in {row.prompt for row in rows if row.prompt}:
        try:
            prompt_lengths[prompt] = len(start_context(lm, messages_of(prompt), manifest.start_ids))
        except RefusedChat as fault:
            faults[prompt] = fault

    texts = [row.text for row in rows]
    lengths = []
    for start in range(0, len(texts), 1024):
        lengths += [len(token_ids) for token_ids in lm.encode(texts[start : start + 1024])]
    return {
        "tokens": lengths,
        "prompt_tokens": [prompt_lengths.get(row.prompt, 0) for row in rows],
        "refusal": [
            f"{places.get(row.id, 'A model-written row')}. {faults[row.prompt]}" if row.prompt in faults else ""
            for row in rows
        ],
    }


def write(folder: Path, manifest: Manifest, content: pa.Table, *, first_wins: bool = False) -> None:
    with arrow_writer(folder / NAME, first_wins=first_wins) as file:
        pq.write_table(content.replace_schema_metadata({"checksum": _checksum(content, manifest)}), file)


def read(folder: Path, manifest: Manifest) -> pa.Table:
    content = read_if_whole(folder, manifest)
    if content is None:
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
            raise  # the file is not at fault
        return None


def damaged(folder: Path, manifest: Manifest) -> InputError:
    return InputError(
        f"{folder / NAME} is missing or damaged. Unless the run is only just starting, give the command that began it "
        f"again, with its DATA ({printable(' '.join(manifest.sources)) or 'none'}). That mends it, and loses nothing."
    )


def _is_as_written(content: pa.Table, manifest: Manifest) -> bool:
    used_optional = [field for field in OPTIONAL if field.name in content.column_names]
    expected = pa.schema([*SCHEMA, *used_optional])
    if content.schema.remove_metadata() != expected or any(column.null_count for column in content.columns):
        return False
    checksum = (content.schema.metadata or {}).get(b"checksum")
    if checksum:
        return checksum == _checksum(content, manifest).encode()
    return upgrade.is_whole_without_checksum(manifest, content)


def _checksum(content: pa.Table, manifest: Manifest) -> str:
    """Return a digest of the run's id and the decoded values, which thus covers Parquet's own structures too."""
    hasher = hashlib.sha256(f"{manifest.id}".encode())
    for column in content.columns:
        values = column.cast(pa.large_string()).combine_chunks()
        hasher.update(pc.binary_length(values).to_numpy())
        as_one_list = pa.LargeListArray.from_arrays([0, len(values)], values)
        hasher.update(pc.binary_join(as_one_list, _EMPTY)[0].as_buffer())
    return hasher.hexdigest()[:32]


def sentences_of(rows: pa.Table, lm: "LanguageModel", start_ids: Sequence[int]) -> Iterator["Sentence"]:
    """Tokenise a run's sentences a few at a time. The run has left out its long prompts, so no limit applies here."""
    from steering.model.sentences import tokenised

    records = chain.from_iterable(chunk.to_pylist() for chunk in rows.to_batches(1024))
    fields = (
        (row["id"], row["text"], row["label"], messages_of(row.get("prompt", "")), row.get("before")) for row in records
    )
    return tokenised(lm, fields, start_ids, math.inf)
