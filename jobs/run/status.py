"""How far a run has come, and warnings about the sentences that were skipped or not kept."""

import json
import logging
import math
import shlex
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jobs.run.checkpoints import saved_rounds, unfinished_steps
from jobs.run.folder import COMPARISON_CACHE, Run
from jobs.run.long_texts import LONG_TEXT, text_id
from jobs.run.vector_table import Spans, VectorTable
from jobs.settings import Stage
from jobs.wording import counted, printable

log = logging.getLogger(__name__)

UNEVEN_YIELD = 0.15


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


def _tally(rows: pa.Table, done: set[str], table: VectorTable, max_loss: float) -> Tally:
    keys, tokens = rows["id"].to_numpy().tolist(), rows["tokens"].to_numpy()
    is_done = np.array([key in done for key in keys], bool)
    losses = np.array([outcome.loss if outcome else math.nan for outcome in map(table.outcomes.get, keys)])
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
        seconds=_wall_seconds(table.spans),
    )


def _wall_seconds(spans: Spans) -> float:
    seconds, reached = 0.0, 0.0
    for start, end in sorted(spans.values()):
        seconds += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return seconds


@dataclass(frozen=True)
class StageStatus:
    total: int
    done: int
    complete: bool
    seconds: float  # during which any worker worked
    rate: float | None  # sentences a second
    seconds_left: float | None


@dataclass(frozen=True)
class Status(StageStatus):
    """The inherited fields describe training."""

    kept: int
    non_finite: int
    saved_steps: int
    skipped: int
    held_out: int  # rows, which are for judging and testing
    long_texts: int  # that are cut into sentences
    classes: dict[str, Counts]
    activations: StageStatus | None
    model: str
    layers: list[int]
    recipe: str
    max_loss: float | None  # the filter; None until training has begun
    paths: list[str]  # the ways that the workers took through the model, in words


def status_of(run: Run) -> Status:
    training, manifest = tally(run, Stage.TRAINING), run.manifest
    return Status(
        **_progress(training),
        kept=training.kept,
        non_finite=training.non_finite,
        saved_steps=saved_steps(run),
        skipped=len(run.skipped),
        held_out=len(run.held_out),
        long_texts=run.long_texts,
        classes=training.classes,
        activations=StageStatus(**_progress(tally(run, Stage.RECORDING))) if Stage.RECORDING in run.stages else None,
        model=manifest.model,
        layers=manifest.layers,
        recipe=manifest.recipe,
        max_loss=manifest.loss_filter,
        paths=sorted(run.sentences.paths or run.activations.paths),
    )


def _progress(counts: Tally) -> dict[str, Any]:
    return {field.name: getattr(counts, field.name) for field in fields(StageStatus)}


def on_long_texts(count: int) -> str:
    return f"Cut into sentences, each after the words before it: {counted(count, 'text')} of over {LONG_TEXT} tokens."


def warn_of_skipped(run: Run) -> None:
    skipped = run.skipped
    refused = skipped.select(["id", "refusal"]).to_pylist() if run.has("refusal") else []
    if refusals := sorted({text_id(row["id"]): row["refusal"] for row in refused if row["refusal"]}.values()):
        places = "".join(f"\n  {printable(own)}" for own in refusals[:10])
        log.warning("Skipped %s whose prompt cannot be read:%s", counted(len(refusals), "row"), places)
        skipped = skipped.filter(pc.field("refusal") == "")
    if skipped:
        examples = skipped.slice(0, 3).to_pylist()
        context = run.manifest.context_tokens if run.has("prompt_tokens") else None
        log.warning(
            "Skipped %d sentences that are empty to the tokenizer or longer than %d tokens%s.%s%s",
            len(skipped),
            run.manifest.max_sentence_tokens,
            f", or that with their prompt pass the {context} that the model reads" if context else "",
            " A new run without --whole-texts cuts long texts into sentences." * run.manifest.whole_texts,
            "".join(f"\n  {row['tokens']} tokens: {printable(row['text'][:60])}..." for row in examples),
        )


def warn_of_yield(run: Run) -> None:
    if not (loss_filter := run.manifest.loss_filter):
        return
    counts = tally(run, Stage.TRAINING)
    if counts.non_finite:
        log.warning("%d sentences turned non-finite and enter no mean. Try --dtype bf16 or fp32.", counts.non_finite)
    cure = (
        f"Train again with --max-steps above {run.manifest.max_steps}, loosen the filter with `stylevec aggregate "
        f"{shlex.quote(str(run.path))} --max-loss {2 * loss_filter:g}`, or start a run with shorter sentences "
        "(--max-chars) or earlier --layers."
    )
    yields = {printable(label): c.kept / max(c.done, c.kept) for label, c in counts.classes.items() if c.done}
    if empty := [label for label, share in yields.items() if not share]:
        rest = " The remaining class has no other to be compared with." if len(yields) - len(empty) == 1 else ""
        log.warning("Nothing was kept of %s, so it has no trained vector.%s %s", ", ".join(empty), rest, cure)
    elif yields and max(yields.values()) - min(yields.values()) > UNEVEN_YIELD:
        low, high = min(yields, key=yields.__getitem__), max(yields, key=yields.__getitem__)
        uneven = f"{yields[high]:.0%} of {high} but {yields[low]:.0%} of {low}"
        log.warning("The yields differ: %s was kept, so the vectors may carry ease as well as style. %s", uneven, cure)
    for label in set(run.corpus["label"].unique().to_pylist()) - counts.classes.keys():
        log.warning(
            "No sentence of %s is in the run, so it has no vector. Raise --limit or --max-chars.", printable(label)
        )
