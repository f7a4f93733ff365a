"""Style vectors against each other and the baselines: swept, tested, and judged. It needs no run folder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from steering.evaluation.baselines import RANDOM, UNSTEERED
from steering.evaluation.bench import Arm, Bench
from steering.evaluation.geometry import is_same
from steering.evaluation.results import Recommendation, Result, Verdict
from steering.evaluation.scores import BUDGET, Answer, Setting
from steering.evaluation.sweep import scores_of, sweep, try_out
from steering.evaluation.verdict import verdict
from steering.style import StyleVector


@dataclass(frozen=True)
class Entry:
    """One method's vectors."""

    name: str
    styles: Mapping[str, StyleVector]  # by label
    files: Mapping[str, str] = field(default_factory=dict)  # by label, for the results to name
    may_be_favoured: bool = True


@dataclass(frozen=True)
class Evaluation:
    verdicts: list[Verdict]
    best: list[Recommendation]
    results: list[Result]  # on the test prompts, at the recommended strengths
    sweep: list[Result] = field(repr=False)
    answers: list[Answer] = field(repr=False)


def evaluate(entries: Sequence[Entry], bench: Bench, strengths: Sequence[float] | None = None) -> Evaluation:
    """Without `strengths`, each vector is swept by its size."""
    styles, firsts = _distinct(entries)
    bench = replace(bench, styles=styles)
    swept, choices = sweep(bench, strengths)
    tested = try_out(bench, choices)

    best = []
    for entry in entries:
        for label in entry.styles:
            first = firsts[entry.name, label]
            choice, same_as = choices[first, label], None if first == entry.name else first
            share, file = bench.share(Setting(first, label, choice.strength)), entry.files.get(label, "")
            best.append(Recommendation(entry.name, label, choice.strength, share, choice.within_budget, same_as, file))
    results = _results(bench, tested)
    deciding = [row for row in results if row.kind == bench.prompts[0].kind]
    eligible = [entry.name for entry in entries if entry.may_be_favoured]
    verdicts = [verdict(label, deciding, best, eligible) for label in bench.requests]
    return Evaluation(verdicts, best, results, _results(bench, swept), swept + tested)


def _distinct(entries: Sequence[Entry]) -> tuple[dict[Arm, StyleVector], dict[Arm, str]]:
    """The vectors to sweep, and for every vector the first method that has it."""
    styles: dict[Arm, StyleVector] = {}
    firsts, sizes = {}, dict[Arm, StyleVector]()
    for entry in entries:
        for label, style in entry.styles.items():
            same = (name for (name, other), vector in styles.items() if other == label and is_same(vector, style))
            firsts[entry.name, label] = first = next(same, entry.name)
            styles.setdefault((first, label), style)
            sizes.setdefault((RANDOM, label), style)
    return styles | sizes, firsts


def _results(bench: Bench, answers: Sequence[Answer]) -> list[Result]:
    by_setting, results = scores_of(answers), []
    for (setting, kind), scores in by_setting.items():
        unsteered = by_setting[Setting(UNSTEERED, setting.label), kind]
        results.append(
            Result(
                *setting,
                residual_share=bench.share(setting),
                kind=kind,
                answers=scores.answers,
                style=scores.style.mean,
                low=scores.style.low,
                high=scores.style.high,
                clear_gain=scores.style.is_clearly_above(unsteered.style),
                perplexity=scores.perplexity,
                distinct_pairs=scores.distinct_pairs,
                relevance=scores.relevance,
                over_budget=BUDGET.breaches(scores, unsteered),
                judges=scores.by_judge,
            )
        )
    return results
