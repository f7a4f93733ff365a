"""Each stage's units of work: what they are made from, and how many are done. It needs no torch."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from jobs.run import written
from jobs.run.checkpoints import refining_checkpoint, rounds_in, unfinished_steps
from jobs.run.files import short_digest, unless_gone
from jobs.run.folder import COMPARISON_CACHE, COMPARISON_PARTS, Run, known_classes
from jobs.run.ledger import WHOLE, Asked, Ledger
from jobs.run.status import Tally, tally
from jobs.run.style_files import stored_digest, style_files
from jobs.run.workload import TRAINED_TOKEN, ComparisonSize
from jobs.settings import SentenceStage
from jobs.settings.groups import ANSWER_TOKENS
from trainer.recipes import REFINING_ROUNDS, refining_work

AGGREGATING = "aggregating"
REFINING = "refining"
COMPARING = "comparing"

# The names of inputs. Any other name is a file of the run or, for one class, the method of one of its vectors.
SENTENCES = "sentences"
ROWS = "rows"
STYLE_VECTORS = "vectors"
RECOMMENDATIONS = "recommendations"
AGGREGATED = "aggregated vectors"
RECOMMENDED_FACTS = ("strength", "strength_from", "usable", "answer_only")

USUAL_BASELINES = 3  # for each class: asked, together and random
LEAST_TOTAL = 1.05  # times what is done, so that a comparison which outruns its estimate still has some left


@dataclass(frozen=True)
class Units:
    """How far one stage has come."""

    total: int | None  # None while it depends on an earlier stage
    done: int = 0
    is_complete: bool = False
    is_stale: bool = False  # whether a result is there that was made from other settings or inputs
    saved_steps: int = 0  # of the unfinished work too
    seconds_left: float | None = None  # by the stage's own pace, once it has begun
    pace: float | None = None  # the seconds that one worker has taken for a unit of work
    work_left: float = 0.0  # for each worker. It gives a waiting stage its time, by an earlier stage's pace


def digest_of_input(run: Run, name: str) -> str:
    """Return the present digest of an input that belongs to no one class."""
    if name == SENTENCES:
        stored = [_stored_counts(run, stage) for stage in run.stages]
        return short_digest([run.manifest.loss_filter, run.manifest.model, run.manifest.methods, stored])
    if name not in (AGGREGATED, STYLE_VECTORS, RECOMMENDATIONS):
        return _file_digest(run.path / name)
    files = style_files(run.path)
    if name == RECOMMENDATIONS:
        recommendations = []
        for file in files:
            recommendations.append([file.metadata.get(fact) for fact in RECOMMENDED_FACTS])
        return short_digest(recommendations)
    made_later = ("refined", "contrast") if name == AGGREGATED else ("contrast",)
    return short_digest([(file.method, file.label, file.digest) for file in files if file.method not in made_later])


def digest_of_class_input(run: Run, label: str, name: str) -> str:
    if name == ROWS:
        return short_digest(run.used_rows.filter(pc.field("label") == label)["id"].to_pylist())
    return stored_digest(run.path, name, label)


def digests_of(run: Run, *names: str) -> dict[str, str]:
    return {name: digest_of_input(run, name) for name in names}


def is_done(run: Run, asked: Asked, ledger: Ledger | None = None) -> bool:
    ledger = ledger or Ledger.read(run, asked.stage)
    return ledger.is_done(asked, _digests_for(run, asked.unit))


def count_rows(run: Run) -> Units | None:
    """Only training and recording need the model to write rows."""
    if not run.stages:
        return None
    if run.lacks_written_rows:
        total = written.count_of_orders(run.manifest)
        texts, seconds = written.load_texts(run.identity)
        seconds_left = seconds * (total / len(texts) - 1) if texts and seconds else None
        return Units(total, len(texts), saved_steps=len(texts), seconds_left=seconds_left)
    total = len(run.corpus)
    uncut = len(run.uncut)
    if uncut:
        return Units(total, total - uncut)
    return Units(total, total, is_complete=True, saved_steps=len(run.written) + run.long_texts)


def count_sentences(stage: SentenceStage, run: Run) -> Units | None:
    if stage not in run.stages:
        return None
    if run.lacks_written_rows:
        return Units(total=None)
    counts = tally(run, stage)
    steps = sum(outcome.steps + 1 for outcome in run.table(stage).outcomes.values())
    pace = None
    if stage is SentenceStage.TRAINING:
        pace = _training_pace(run, counts, steps)
        steps += sum(unfinished_steps(run.identity, run.trained_ids()).values())
    return Units(
        counts.total, counts.done, counts.complete, saved_steps=steps, seconds_left=counts.seconds_left, pace=pace
    )


def count_aggregations(run: Run) -> Units | None:
    if not run.stages:
        return None
    ledger = Ledger.read(run, AGGREGATING)
    has_all_sentences = all(tally(run, stage).complete for stage in run.stages)
    is_complete = has_all_sentences and is_done(run, Asked(AGGREGATING), ledger)
    return Units(1, int(is_complete), is_complete, is_stale=bool(ledger.finished) and not is_complete)


def count_refinings(run: Run) -> Units | None:
    ledger = Ledger.read(run, REFINING)
    labels = set(known_classes(run).values()) if ledger.asked else set()
    wanted = [asked for asked in ledger.asked.values() if asked.is_wanted and asked.unit in labels]
    if not wanted:
        return None
    unfinished = [asked.unit for asked in wanted if not is_done(run, asked, ledger)]
    under_way = [rounds_in(refining_checkpoint(run.path, label)) for label in unfinished]
    saved_rounds = sum(rounds for rounds, _ in under_way)

    def work_of(rounds: int) -> int:
        return refining_work(rounds, has_reward=bool(run.stages))

    class_work = work_of(REFINING_ROUNDS)
    saved_work = work_of(saved_rounds) - work_of(0)
    finished_seconds = [finished.seconds for finished in ledger.finished.values() if finished.seconds]
    timed_work = class_work * len(finished_seconds) + saved_work
    timed_seconds = sum(finished_seconds) + sum(seconds for _, seconds in under_way)
    pace = timed_seconds / timed_work if timed_work else None
    busy_workers = max(1, min(len(unfinished), _count_workers(run)))
    work_left = (class_work * len(unfinished) - saved_work) / busy_workers
    done = len(wanted) - len(unfinished)
    return Units(
        total=len(wanted),
        done=done,
        is_complete=not unfinished,
        is_stale=any(label in ledger.finished for label in unfinished) and not saved_rounds,
        saved_steps=saved_rounds + (REFINING_ROUNDS + 1) * done,  # the held-out test counts as one
        seconds_left=pace * work_left if pace and unfinished else None,
        pace=pace,
        work_left=work_left,
    )


def stale_refinings(run: Run) -> list[str]:
    """Return the labels whose refined vector learned from rows or a vector that have changed since."""
    stale = []
    for label, finished in Ledger.read(run, REFINING).finished.items():
        sources = {name: digest for name, digest in finished.inputs.items() if name != "refined"}
        if any(digest_of_class_input(run, label, name) != digest for name, digest in sources.items()):
            stale.append(label)
    return stale


def count_answers(run: Run) -> Units | None:
    """The sweep decides as it goes how many answers it needs, so until the end their total is an estimate."""
    ledger = Ledger.read(run, COMPARING)
    if WHOLE not in ledger.asked:
        return None
    parts = list(_read_caches(*run.path.glob(f"{COMPARISON_PARTS}/*.json")))
    saved = sum(_count_results(cache) for cache in (*parts, *_read_caches(run.path / COMPARISON_CACHE)))
    if is_done(run, ledger.asked[WHOLE], ledger):
        answers = ledger.finished[WHOLE].count
        return Units(answers, answers, is_complete=True, saved_steps=saved)

    workers = _count_workers(run)
    answered = {key for part in parts for key in part["replies"]}
    work_done = sum(part.get("work", 0) for part in parts)
    if not answered or not work_done:
        work = _usual_comparison(run, ledger.asked[WHOLE]).work
        return Units(total=None, is_stale=bool(ledger.finished), saved_steps=saved, work_left=work / workers)

    total = max(math.ceil(LEAST_TOTAL * len(answered)), *(part["expected_answers"] for part in parts))
    total_work = max(LEAST_TOTAL * work_done, *(part.get("expected_work", 0) for part in parts))
    pace = sum(part.get("seconds", 0) for part in parts) / work_done
    return Units(total, len(answered), saved_steps=saved, seconds_left=pace * (total_work - work_done) / workers)


def _training_pace(run: Run, counts: Tally, steps: int) -> float | None:
    if not counts.done:
        return None
    worker_seconds = sum(saved - began for began, saved in run.sentences.spans.values())
    mean_steps = steps / len(run.sentences.outcomes)
    return worker_seconds / (counts.done_tokens * mean_steps * TRAINED_TOKEN)


def _usual_comparison(run: Run, asked: Asked) -> ComparisonSize:
    """Return the size of a comparison that has not begun, as if it had the bundled prompts."""
    classes = len([label for label in known_classes(run).values() if label != run.neutral])
    refined = sum(order.is_wanted for order in Ledger.read(run, REFINING).asked.values())
    # A run with sentences has a vector of each stage and a contrast for every class.
    methods = len(run.stages) + 1 if run.stages else 0
    answer_tokens = int(asked.flags.get("max_new_tokens", ANSWER_TOKENS))
    return ComparisonSize(classes * methods + refined, classes * USUAL_BASELINES, answer_tokens)


def _digests_for(run: Run, unit: str) -> Callable[[str], str]:
    return partial(digest_of_input, run) if unit == WHOLE else partial(digest_of_class_input, run, unit)


def _stored_counts(run: Run, stage: SentenceStage) -> tuple[int, int, int]:
    """Return the counts of selected sentences, stored sentences and steps. A retry changes only the last."""
    outcomes = run.table(stage).refresh()
    selected = run.selection if stage is SentenceStage.TRAINING else run.recording_selection
    return len(selected), len(outcomes), sum(outcome.steps for outcome in outcomes.values())


def _file_digest(path: Path) -> str:
    with unless_gone():
        return hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    return ""


def _read_caches(*paths: Path) -> Iterator[dict[str, Any]]:
    for path in paths:
        with unless_gone(), suppress(ValueError):  # `compare` says what is wrong with it
            cache = json.loads(path.read_bytes())
            if isinstance(cache, dict) and "replies" in cache:
                yield cache


def _count_results(cache: dict[str, Any]) -> int:
    return sum(len(results) for results in cache.values() if isinstance(results, dict | list))


def _count_workers(run: Run) -> int:
    return max(1, len(run.worker_files()))
