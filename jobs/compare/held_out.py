"""The data that a run's vectors have not seen: rows for the judges, and prompts for the sweep and the test."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from jobs.corpus.chats import messages_of
from jobs.corpus.corpus import HELD_OUT_OF_A_CLASS, rows_for_judges
from jobs.run.folder import Run
from jobs.run.styles import refinings
from steering.evaluation.prompt_sets import distinct_shuffled, prompt_key
from steering.model.prompts import Prompt

LONGEST_PROMPT = 512  # tokens, and at most a quarter of the model's context


class JudgeRows(NamedTuple):
    texts: dict[str, list[str]]  # by label
    from_the_run: int = 0  # how many of the texts the run's vectors were also made from


def seen_rows(run: Run) -> pa.Table:
    """Return the rows that a vector was made from, or that refining has read."""
    if not refinings(run):
        return run.used_rows
    return run.corpus.filter(_is_among(run.used_rows) | _is_among(run.refining_rows))


def judge_rows(run: Run, labels: Sequence[str], rivals: Iterable[Run] = ()) -> JudgeRows:
    """Return rows for the judges that no vector of these runs has seen.

    Only a class that holds out no rows may have to borrow some that its vectors were made from.
    """
    # Only rows that pass --max-chars are reworded, and with the others a judge would learn to tell lengths apart.
    rows = run.short_rows if run.manifest.neutral_rows else run.corpus
    unseen = rows.filter(~_is_among(seen_rows(run)))
    for rival in rivals:
        unseen = unseen.filter(~_is_among(rival.used_rows))
    if run.has("held_out"):
        unseen = unseen.sort_by([("held_out", "descending")])
    lendable = run.used_rows
    if refinings(run):
        lendable = lendable.filter(~_is_among(run.refining_rows))
    wanted = rows_for_judges(len(labels))

    texts = {}
    borrowed = 0
    for label in labels:
        texts[label] = _texts(unseen, label)[:wanted].to_pylist()
        used = _texts(lendable, label)
        holds_some_out = bool(texts[label]) and len(_texts(run.held_out, label)) > 0
        has_too_few = len(texts[label]) < min(HELD_OUT_OF_A_CLASS, len(used))
        if has_too_few and not holds_some_out:
            missing = wanted - len(texts[label])
            loan = used[::-1][:missing].to_pylist()
            texts[label] += loan
            borrowed += len(loan)
    return JudgeRows(texts, borrowed)


def own_prompts(run: Run) -> list[Prompt]:
    """Return the user's prompts that only held-out rows have, in an order that no seed affects."""
    if not run.has("prompt") or not run.has("held_out"):
        return []
    longest = LONGEST_PROMPT
    if run.manifest.context_tokens:
        longest = min(longest, run.manifest.context_tokens // 4)
    candidates = [
        row["prompt"]
        for row in run.held_out.to_pylist()
        if row["prompt"]
        and not row.get("model_written")
        and not row.get("refusal")
        and row.get("prompt_tokens", 0) <= longest
    ]
    training_prompts = run.corpus.filter(~pc.field("held_out"))["prompt"].unique().to_pylist()
    taken = {prompt_key(messages_of(prompt)) for prompt in training_prompts}

    prompts: list[Prompt] = []
    for prompt in map(messages_of, distinct_shuffled(candidates)):
        key = prompt_key(prompt)
        if key not in taken:
            taken.add(key)
            prompts.append(prompt)
    return prompts


def _is_among(rows: pa.Table) -> pc.Expression:
    return pc.field("id").isin(rows["id"].combine_chunks())


def _texts(rows: pa.Table, label: str) -> pa.ChunkedArray:
    return rows.filter(pc.field("label") == label)["text"]
