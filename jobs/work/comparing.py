"""The stage that compares. Workers share the vectors, and then one of them gives the verdict from all the answers."""

import math

from jobs.compare.comparing import RunComparison
from jobs.compare.comparison import ANSWERS_FILE, RESULTS_FILE
from jobs.run import ledger, units
from jobs.run.files import short_digest
from jobs.run.ledger import WHOLE, Finished
from jobs.work.job import Job
from steering.evaluation.bench import MethodAndLabel

SWEEPING = "sweeping"


def compare(job: Job) -> bool:
    run = job.run
    asked = job.orders.comparing
    settings = job.orders.comparison
    assert asked and settings

    def verdict_left() -> list[str]:
        return [] if units.is_done(run, asked) else [WHOLE]

    if not verdict_left():
        return True
    inputs = units.digests_of(run, units.SENTENCES, units.STYLE_VECTORS)
    comparison = RunComparison(run, settings, lambda: job.lm)
    job.commit(has_work=True)

    # A launcher's other ranks may still be starting, but another shard may not run at all.
    is_shared = job.worker.count > 1 or job.team.others()
    groups = _groups(comparison.contest.vectors, job.expected_workers) if is_shared else []
    by_name = {short_digest([asked.settings, inputs, group]): group for group in groups}

    def groups_left() -> list[str]:
        if job.team.is_claimed(units.COMPARING, WHOLE) or not verdict_left():
            return []
        comparison.cache.read_parts()
        return [name for name in by_name if name not in comparison.cache.swept]

    def sweep(name: str) -> None:
        comparison.contest.sweep(by_name[name])
        comparison.cache.note_swept(name)

    def give_verdict(_: str) -> None:
        result = comparison.finish()
        outputs = units.digests_of(run, units.RECOMMENDATIONS, RESULTS_FILE, ANSWERS_FILE)
        answers = len(result.answers) + len(result.fact_answers)
        ledger.store(run, Finished(units.COMPARING, WHOLE, asked.settings, inputs | outputs, count=answers))

    return job.share(SWEEPING, groups_left, sweep) and job.share(units.COMPARING, verdict_left, give_verdict)


def _groups(vectors: list[MethodAndLabel], workers: int) -> list[list[MethodAndLabel]]:
    """Return one group for each worker, since the vectors of a group answer in the same batches."""
    if workers < 2:
        return []
    size = math.ceil(len(vectors) / workers)
    return [vectors[start : start + size] for start in range(0, len(vectors), size)]
