"""How far a run has come."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from jobs.run.folder import COMPARISON_CACHE, Run
from jobs.run.part_files import Spans
from jobs.run.parts import Parts
from jobs.run.refining_state import saved_rounds
from jobs.run.state import unfinished_steps
from jobs.settings import Stage


@dataclass
class Counts:
    total: int = 0
    done: int = 0
    kept: int = 0


@dataclass
class Tally(Counts):
    classes: dict[str, Counts] = field(default_factory=dict)
    non_finite: int = 0
    total_tokens: int = 0
    done_tokens: int = 0
    seconds: float = 0.0  # while any worker worked

    @property
    def complete(self) -> bool:
        return self.done == self.total

    @property
    def rate(self) -> float | None:
        """Sentences a second."""
        return self.done / self.seconds if self.seconds else None

    @property
    def seconds_left(self) -> float | None:
        """By tokens, since short sentences go first."""
        return self.seconds * (self.total_tokens / self.done_tokens - 1) if self.done_tokens else None


def tally(run: Run, stage: Stage) -> Tally:
    if stage is Stage.TRAINING:
        return _tally(run.selection, run.trained_ids(), run.sentences, run.manifest.loss_filter or 0)
    return _tally(run.recording_selection, run.recorded_ids(), run.activations, math.inf)


def saved_steps(run: Run) -> int:
    """A count that any saved work changes, even if no sentence ends.

    Ending a sentence, recording one, a round of refining and each result of the comparison count as a step.
    """
    under_way = unfinished_steps(run.identity, run.trained_ids())
    ended = (*run.sentences.outcomes.values(), *run.activations.refresh().values())
    later = saved_rounds(run.path) + _comparison_steps(run)
    return sum(under_way.values()) + sum(outcome.steps + 1 for outcome in ended) + later


def _comparison_steps(run: Run) -> int:
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):  # `compare` says what is wrong with it
        cache = json.loads((run.path / COMPARISON_CACHE).read_bytes())
        return len(cache["probes"]) + sum(1 + ("perplexity" in reply) for reply in cache["replies"].values())
    return 0


def _tally(rows: pa.Table, done: set[str], parts: Parts, max_loss: float) -> Tally:
    keys, tokens = rows["id"].to_numpy().tolist(), rows["tokens"].to_numpy()
    is_done = np.array([key in done for key in keys], bool)
    losses = np.array([outcome.loss if outcome else math.nan for outcome in map(parts.outcomes.get, keys)])
    is_kept = losses < max_loss
    labels = rows["label"].combine_chunks().dictionary_encode()
    places, names = labels.indices.to_numpy(), labels.dictionary.to_pylist()
    by_class = [np.bincount(places[chosen], minlength=len(names)).tolist() for chosen in (..., is_done, is_kept)]
    total, done_count, kept = map(sum, by_class)
    return Tally(
        total=total,
        done=done_count,
        kept=kept,
        classes={name: Counts(*counts) for name, *counts in sorted(zip(names, *by_class, strict=True))},
        non_finite=int(np.isinf(losses).sum()),
        total_tokens=int(tokens.sum()),
        done_tokens=int(tokens[is_done].sum()),
        seconds=_wall_seconds(parts.spans),
    )


def _wall_seconds(spans: Spans) -> float:
    seconds, reached = 0.0, 0.0
    for start, end in sorted(spans.values()):
        seconds += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return seconds
