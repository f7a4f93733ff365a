"""What the vectors took to make, what comparing them took, and how training ended."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from jobs.compare.candidates import Candidate, loss_limit
from jobs.run.folder import Run
from jobs.run.tally import recording_tally, training_tally
from steering.evaluation.scores import Answer

BINS_UNDER_THE_LIMIT = 20


def making_cost(method: Candidate) -> dict[str, Any]:
    """Training reads a sentence once for each step, kept or not. Recording's time is shared out by tokens."""
    run = method.run
    if method.parts is run.sentences:
        outcomes, rows = run.sentences.outcomes, run.selection
        steps = [outcomes[key].steps if key in outcomes else 0 for key in rows["id"].to_numpy()]
        tally, tokens = training_tally(run), int(np.dot(steps, rows["tokens"].to_numpy()))
        return {"sentences": tally.done, "tokens": tokens, "seconds": tally.seconds}
    tally, tokens = recording_tally(run), _tokens(method.rows)
    seconds = tally.seconds * tokens / max(tally.done_tokens, 1)
    return {"sentences": len(method.rows), "tokens": tokens, "seconds": seconds}


def answering_cost(answers: Sequence[Answer]) -> dict[str, Any]:
    replies = {answer.reply.key: answer.reply for answer in answers}.values()  # classes share some
    return {
        "answers": len(replies),
        "answer_tokens": sum(len(reply.token_ids) for reply in replies),
        "answer_seconds": sum(reply.seconds for reply in replies),
    }


def losses(run: Run) -> dict[str, Any] | None:
    """A histogram with the filter on an edge. The last bin takes all that lies beyond."""
    outcomes = run.sentences.refresh()
    values = np.array([outcomes[key].loss for key in run.selection["id"].to_numpy() if key in outcomes])
    if not (limit := loss_limit(run)) or not len(values):
        return None
    width = limit / BINS_UNDER_THE_LIMIT
    bins = math.ceil(np.clip(values.max() / width, 1.2 * BINS_UNDER_THE_LIMIT, 3 * BINS_UNDER_THE_LIMIT))
    counts = np.bincount(np.minimum(values / width, bins - 1).astype(int), minlength=bins)
    kept = int((values < limit).sum())
    return {"max_loss": limit, "done": len(values), "kept": kept, "bin_width": width, "counts": counts.tolist()}


def _tokens(rows: pa.Table) -> int:
    return int(rows["tokens"].to_numpy().sum())
