"""From a run's tables to sentences and vectors, and back."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

import pyarrow as pa
import torch
from torch import Tensor

from jobs.corpus.chats import messages_of
from jobs.run.folder import Run
from jobs.run.group_sums import vector_array
from jobs.run.part_files import GROUP_BYTES, Outcome
from steering.activations import Activation
from steering.model.language_model import LanguageModel
from steering.model.sentences import Sentence, tokenised
from steering.vector import LabelledVector
from trainer import SentenceVector

if TYPE_CHECKING:
    import pandas as pd

R = TypeVar("R", bound=LabelledVector)

SENTENCE_COLUMNS = {
    "id": pa.string(),
    "text": pa.string(),
    "label": pa.string(),
    "token_ids": pa.list_(pa.int32()),
    "loss": pa.float32(),
    "steps": pa.int32(),
    "exact": pa.bool_(),
}


def sentences_of(rows: pa.Table, lm: LanguageModel, start_ids: Sequence[int]) -> Iterator[Sentence]:
    """Rows of the corpus, tokenised a few at a time."""
    found = (row for chunk in rows.to_batches(1024) for row in chunk.to_pylist())
    return tokenised(lm, ((r["id"], r["text"], r["label"], messages_of(r.get("prompt", ""))) for r in found), start_ids)


def in_pieces(as_table: Callable[[Sequence[R]], pa.Table], results: Sequence[R]) -> Iterator[pa.Table]:
    """A row group at a time, so that the vectors are never all copied at once."""
    stride = max(1, GROUP_BYTES // results[0].vector.nbytes)
    return (as_table(results[start : start + stride]) for start in range(0, len(results), stride))


def sentence_table(results: Sequence[SentenceVector]) -> pa.Table:
    columns = {name: pa.array([getattr(r, name) for r in results], kind) for name, kind in SENTENCE_COLUMNS.items()}
    return pa.table({**columns, "vector": vector_column(torch.stack([r.vector for r in results]))})


def sentence_frame(run: Run, *, vectors: bool) -> "pd.DataFrame":
    table, outcomes = run.selection, run.sentences.refresh()
    ids = table["id"].to_pylist()
    if not (limit := run.manifest.loss_filter):
        return table.to_pandas()
    for name in Outcome._fields:
        values = [getattr(outcomes[key], name) if key in outcomes else None for key in ids]
        table = table.append_column(name, pa.array(values, SENTENCE_COLUMNS[name]))
    frame = table.to_pandas().assign(kept=lambda rows: rows["loss"] < limit)
    if vectors:
        groups = run.sentences.rows(key for key in ids if key in outcomes)
        found = dict(
            pair for rows in groups for pair in zip(rows["id"].to_pylist(), vectors_of(rows).numpy(), strict=True)
        )
        frame["vector"] = [found.get(key) for key in ids]
    return frame


def activation_table(results: Sequence[Activation]) -> pa.Table:
    return pa.table({"id": [r.id for r in results], "vector": vector_column(torch.stack([r.vector for r in results]))})


def vector_column(vectors: Tensor) -> pa.Array:
    _, layers, width = vectors.shape
    values = pa.concat_arrays([pa.array(vectors.flatten().numpy())])  # a copy in Arrow's own memory
    return pa.FixedSizeListArray.from_arrays(pa.FixedSizeListArray.from_arrays(values, width), layers)


def vectors_of(table: pa.Table) -> Tensor:
    """[row, layer, hidden]"""
    return torch.tensor(vector_array(table))
