"""What the vectors took to make, what comparing them took, and how training ended."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jobs.compare.candidates import Candidate
from jobs.report.comparison import Cost, LossHistogram
from jobs.run.folder import Run
from jobs.run.tally import tally
from jobs.settings import Stage
from steering.evaluation.baselines import PROMPTED, RANDOM, UNSTEERED
from steering.evaluation.scores import Answer, FactAnswer

BINS_UNDER_THE_LIMIT = 20


def costs(candidates: Sequence[Candidate], answers: Sequence[Answer | FactAnswer]) -> list[Cost]:
    making = [*(own.cost or _making(own) for own in candidates), *map(Cost, (PROMPTED, RANDOM, UNSTEERED))]
    return [_with_answers(cost, answers) for cost in making]


def _making(candidate: Candidate) -> Cost:
    """Training reads a sentence once for each step, kept or not. Recording's time is divided by tokens."""
    run, stored = candidate.run, candidate.stored
    if stored.parts is run.sentences:
        counts, outcomes = tally(run, Stage.TRAINING), run.sentences.outcomes
        steps = [outcomes[key].steps if key in outcomes else 0 for key in run.selection["id"].to_numpy()]
        return Cost(candidate.name, counts.done, int(np.dot(steps, run.selection["tokens"].to_numpy())), counts.seconds)
    counts, tokens = tally(run, Stage.RECORDING), int(stored.rows["tokens"].to_numpy().sum())
    return Cost(candidate.name, len(stored.rows), tokens, counts.seconds * tokens / max(counts.done_tokens, 1))


def _with_answers(cost: Cost, answers: Sequence[Answer | FactAnswer]) -> Cost:
    """A reply that several classes use counts once."""
    replies = {own.reply.key: own.reply for own in answers if own.setting.method == cost.method}.values()
    tokens, seconds = sum(len(reply.token_ids) for reply in replies), sum(reply.seconds for reply in replies)
    return replace(cost, answers=len(replies), answer_tokens=tokens, answer_seconds=seconds)


def losses(run: Run) -> LossHistogram | None:
    """A histogram with the filter on an edge. The last bin takes all that lies beyond."""
    outcomes = run.sentences.refresh()
    values = np.array([outcomes[key].loss for key in run.selection["id"].to_numpy() if key in outcomes])
    if not (limit := run.manifest.loss_filter) or not len(values):
        return None
    width = limit / BINS_UNDER_THE_LIMIT
    bins = math.ceil(np.clip(values.max() / width, 1.2 * BINS_UNDER_THE_LIMIT, 3 * BINS_UNDER_THE_LIMIT))
    counts = np.bincount(np.minimum(values / width, bins - 1).astype(int), minlength=bins)
    return LossHistogram(limit, len(values), int((values < limit).sum()), width, counts.tolist())
