"""How far a run has come, and warnings about the sentences that were skipped or not kept."""

import logging
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jobs.run.folder import Run
from jobs.run.long_texts import LONG_TEXT, text_id
from jobs.run.vector_table import Spans, VectorTable
from jobs.settings import SentenceStage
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
    has_all_rows: bool = True

    @property
    def complete(self) -> bool:
        return self.has_all_rows and self.done == self.total

    @property
    def rate(self) -> float | None:
        """The number of sentences done in a second."""
        return self.done / self.seconds if self.seconds else None

    @property
    def seconds_left(self) -> float | None:
        """The estimate goes by tokens, since short sentences go first."""
        return self.seconds * (self.total_tokens / self.done_tokens - 1) if self.done_tokens else None


def tally(run: Run, stage: SentenceStage) -> Tally:
    if stage is SentenceStage.TRAINING:
        counts = _tally(run.selection, run.trained_ids(), run.sentences, run.manifest.loss_filter or 0)
    else:
        counts = _tally(run.recording_selection, run.recorded_ids(), run.activations, math.inf)
    counts.has_all_rows = not run.lacks_rows
    return counts


def _tally(rows: pa.Table, done: set[str], table: VectorTable, max_loss: float) -> Tally:
    keys = rows["id"].to_numpy().tolist()
    tokens = rows["tokens"].to_numpy()
    is_done = np.array([key in done for key in keys], bool)
    losses = np.array([outcome.loss if outcome else math.nan for outcome in map(table.outcomes.get, keys)])
    is_kept = losses < max_loss

    labels = rows["label"].combine_chunks().dictionary_encode()
    class_numbers = labels.indices.to_numpy()
    names = labels.dictionary.to_pylist()
    class_totals = np.bincount(class_numbers, minlength=len(names)).tolist()
    class_done = np.bincount(class_numbers[is_done], minlength=len(names)).tolist()
    class_kept = np.bincount(class_numbers[is_kept], minlength=len(names)).tolist()
    by_class = sorted(zip(names, class_totals, class_done, class_kept, strict=True))
    return Tally(
        total=sum(class_totals),
        done=sum(class_done),
        kept=sum(class_kept),
        classes={name: Counts(*counts) for name, *counts in by_class},
        non_finite=int(np.isinf(losses).sum()),
        total_tokens=int(tokens.sum()),
        done_tokens=int(tokens[is_done].sum()),
        seconds=_wall_seconds(table.spans),
    )


def _wall_seconds(spans: Spans) -> float:
    """Return the time during which any worker worked, counting overlaps once."""
    seconds = 0.0
    reached = 0.0
    for start, end in sorted(spans.values()):
        seconds += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return seconds


class Phase(StrEnum):
    NOT_ASKED_FOR = "not asked for"
    WAITING = "waiting"
    UNDER_WAY = "under way"
    DONE = "done"
    STALE = "stale"  # its result was made from other settings or inputs


@dataclass(frozen=True)
class StageState:
    name: str
    state: Phase
    unit: str  # what `done` and `total` count. It is empty where the stage is one piece of work
    done: int
    total: int | None
    seconds_left: float | None
    saved_steps: int


def first_unfinished(stages: Sequence[StageState]) -> StageState | None:
    """Return the first stage that was asked for and is not done. If none was asked for, that is the first stage."""
    asked = [stage for stage in stages if stage.state is not Phase.NOT_ASKED_FOR]
    if not asked:
        asked = list(stages[:1])
    return next((stage for stage in asked if stage.state is not Phase.DONE), None)


@dataclass(frozen=True)
class SentenceStatus:
    total: int
    done: int
    complete: bool
    seconds: float  # during which any worker worked
    rate: float | None  # sentences a second
    seconds_left: float | None


@dataclass(frozen=True)
class Status(SentenceStatus):
    """The inherited fields describe training."""

    kept: int
    non_finite: int
    saved_steps: int
    skipped: int
    held_out: int  # rows, which are for judging and testing
    long_texts: int  # that are cut into sentences
    classes: dict[str, Counts]
    activations: SentenceStatus | None
    model: str
    layers: list[int]
    recipe: str
    max_loss: float | None  # the filter; None until training has begun
    paths: list[str]  # the ways that the workers took through the model, in words
    stages: list[StageState]
    finished: bool  # whether every stage that was asked for is done


def status_of(run: Run, stages: list[StageState]) -> Status:
    manifest = run.manifest
    training = tally(run, SentenceStage.TRAINING)
    activations = None
    if SentenceStage.RECORDING in run.stages:
        activations = SentenceStatus(**_progress(tally(run, SentenceStage.RECORDING)))
    return Status(
        **_progress(training),
        kept=training.kept,
        non_finite=training.non_finite,
        saved_steps=sum(stage.saved_steps for stage in stages),
        skipped=len(run.skipped),
        held_out=len(run.held_out),
        long_texts=run.long_texts,
        classes=training.classes,
        activations=activations,
        model=manifest.model,
        layers=manifest.layers,
        recipe=manifest.recipe,
        max_loss=manifest.loss_filter,
        paths=sorted(run.sentences.paths or run.activations.paths),
        stages=stages,
        finished=not first_unfinished(stages),
    )


def _progress(counts: Tally) -> dict[str, Any]:
    return {field.name: getattr(counts, field.name) for field in fields(SentenceStatus)}


def long_texts_notice(count: int) -> str:
    return f"Cut into sentences, each after the words before it: {counted(count, 'text')} of over {LONG_TEXT} tokens."


def warn_of_skipped(run: Run) -> None:
    skipped = run.skipped
    rows = skipped.select(["id", "refusal"]).to_pylist() if run.has("refusal") else []
    refusals = {text_id(row["id"]): row["refusal"] for row in rows if row["refusal"]}
    if refusals:
        places = "".join(f"\n  {printable(refusal)}" for refusal in sorted(refusals.values())[:10])
        log.warning("Skipped %s whose prompt cannot be read:%s", counted(len(refusals), "row"), places)
        skipped = skipped.filter(pc.field("refusal") == "")
    if not skipped:
        return

    examples = skipped.slice(0, 3).to_pylist()
    context = run.manifest.context_tokens if run.has("prompt_tokens") else None
    log.warning(
        "Skipped %d sentences that are empty to the tokenizer or longer than %d tokens%s.%s%s",
        len(skipped),
        run.manifest.max_sentence_tokens,
        f", or that with their prompt pass the {context} that the model reads" if context else "",
        " A new run without --whole-texts cuts long texts into sentences." if run.manifest.whole_texts else "",
        "".join(f"\n  {row['tokens']} tokens: {printable(row['text'][:60])}..." for row in examples),
    )


def warn_of_yield(run: Run) -> None:
    """Warn if a class has no kept sentence, or if the share that was kept differs much between classes."""
    loss_filter = run.manifest.loss_filter
    if not loss_filter:
        return
    counts = tally(run, SentenceStage.TRAINING)
    if counts.non_finite:
        log.warning("%d sentences turned non-finite and enter no mean. Try --dtype bf16 or fp32.", counts.non_finite)
    cure = (
        f"Train again with --max-steps above {run.manifest.max_steps}, loosen the filter with `stylevec aggregate "
        f"{shlex.quote(str(run.path))} --max-loss {2 * loss_filter:g}`, or start a run with shorter sentences "
        "(--max-chars) or earlier --layers."
    )

    yields = {}
    for label, class_counts in counts.classes.items():
        if class_counts.done:
            yields[printable(label)] = class_counts.kept / max(class_counts.done, class_counts.kept)
    empty = [label for label, share in yields.items() if not share]
    if empty:
        rest = " The remaining class has no other to be compared with." if len(yields) - len(empty) == 1 else ""
        log.warning("Nothing was kept of %s, so it has no trained vector.%s %s", ", ".join(empty), rest, cure)
    elif yields and max(yields.values()) - min(yields.values()) > UNEVEN_YIELD:
        lowest = min(yields, key=yields.__getitem__)
        highest = max(yields, key=yields.__getitem__)
        uneven = f"{yields[highest]:.0%} of {highest} but {yields[lowest]:.0%} of {lowest}"
        log.warning("The yields differ: %s was kept, so the vectors may carry ease as well as style. %s", uneven, cure)
    for label in set(run.corpus["label"].unique().to_pylist()) - counts.classes.keys():
        log.warning(
            "No sentence of %s is in the run, so it has no vector. Raise --limit or --max-chars.", printable(label)
        )
