"""What the commands print when they are done: counts by class, style vectors, the verdict, and what to try next."""

import shlex
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING

from jobs.api import RunResult, Status
from jobs.cli.console import table
from jobs.run.folder import Run
from jobs.run.status import StageStatus, on_long_texts
from jobs.wording import EXAMPLE_PROMPT, duration, printable

if TYPE_CHECKING:
    from jobs.compare.comparison import Comparison
    from steering.evaluation.pairs import PairShift
    from steering.evaluation.results import Result


def counts_text(status: Status) -> str:
    lines = []
    if status.max_loss:
        rows = [(label, c.kept, c.done, c.total) for label, c in status.classes.items()]
        counts = table([("class", "kept", "done", "total"), *rows, ("all", status.kept, status.done, status.total)])
        lines += [counts, "", f"A sentence is kept if its loss is under {status.max_loss:g}.", _pace("Trained", status)]
    if status.activations:
        lines.append(_pace("Recorded", status.activations))
    if status.long_texts:
        lines.append(on_long_texts(status.long_texts))
    return "\n".join([*lines, *(f"The model ran on {path}." for path in status.paths)])


def print_summary(result: RunResult | list[RunResult]) -> None:
    """Of several workers, only the one that aggregated prints."""
    if isinstance(result, RunResult):
        _print_run(result)
    elif done := [own for own in result if own.aggregated]:
        rows = [(own.path.name, *attrgetter("kept", "done", "total")(own.status)) for own in done]
        print(table([("run", "kept", "done", "total"), *rows]))
        folder = done[0].path.parent
        print(f"\nTry next:\n  {shlex.join(['stylevec', 'results', str(folder), '--out', str(folder / 'study')])}")


def _print_run(result: RunResult) -> None:
    from jobs.run.methods import METHODS, REFINED
    from jobs.run.styles import improved_styles, style_path

    if not result.aggregated:
        return
    print(counts_text(result.status))
    styles = result.styles
    found = {
        style_path(result.path, name, label): own for name in METHODS for label, own in styles.get(name, {}).items()
    }
    if found:
        rows = [
            (
                f"{style.method}/{file.name}",
                style.count,
                f"{style.residual_share:.1%}",
                "" if style.complete else "(unfinished run)",
            )
            for file, style in found.items()
        ]
        print(f"\nStyle vectors in {result.path / 'styles'}")
        print(table([("file", "sentences", "share of the residual", ""), *rows]))
    if result.comparison:
        print(comparison_summary(result.path, result.comparison))
    elif found:
        run = Run.open(result.path)
        method = REFINED.name if (improved := improved_styles(run)) else next(own.method for own in found.values())
        label = [label for label in improved or styles[method] if label != run.neutral][-1]
        generate = ["generate", EXAMPLE_PROMPT, "--vector", str(style_path(result.path, method, label))]
        commands = [["run", "--out", str(result.path)]] * (not improved) + [generate]
        print("\nTry next:", *(f"  {shlex.join(['stylevec', *words])}" for words in commands), sep="\n")


def _pace(verb: str, stage: StageStatus) -> str:
    text = f"{verb} {stage.done:,} of {stage.total:,} sentences"
    if stage.rate:
        text += f" in {duration(stage.seconds)}, {stage.rate:.1f} a second"
    if not stage.complete:
        text += "; unfinished" + (f", about {duration(stage.seconds_left)} left" if stage.seconds_left else "")
    return text + "."


def refining_summary(run: Path) -> str:
    from jobs.run.styles import refined_styles

    rows = [("class", "strength", "")]
    for label, style in refined_styles(Run.open(run)).items():
        assert style.refining
        if style.refining.improved:
            remark = f"learned from {style.refining.sources}"
        else:
            remark = f"not recommended: {style.refining.why_not_kept}"
        rows.append((label, f"{style.strength:g}" if style.usable else "none usable", remark))
    return (
        f"{table(rows)}\n\nThe vectors are in {run / 'styles' / 'refined'}. "
        f"To measure them against asking in the prompt, try next:\n  {shlex.join(['stylevec', 'compare', str(run)])}"
    )


def comparison_summary(run: Path, comparison: "Comparison") -> str:
    from jobs.compare.comparison import generate_command
    from steering.evaluation.evaluator import FAILURES

    kind = comparison.protocol.prompts[0]
    results = {(row.method, row.label): row for row in comparison.results if row.kind == kind.kind}
    lines = [
        f"\nGood answers to {len(kind.test)} {printable(kind.kind)} prompts, with the 95% interval, and why the others "
        "failed.\nA good answer is in the style, fluent, on the subject, and no refusal."
    ]
    for verdict in comparison.verdicts:
        label = verdict.label
        rows = [
            _result_row(results[method, label], FAILURES) for method in comparison.methods if (method, label) in results
        ]
        lines += ["", table([[label, "strength", "good", *FAILURES, "facts kept", ""], *rows]), printable(verdict.text)]
        if verdict.usable:
            lines.append(printable(f"Use {run / verdict.file} at strength {verdict.strength:g}."))
    if shifts := comparison.chosen_pairs:
        heads = ("class", "method", "strength", "pairs", "change in log-odds", "wrong way")
        lines += [
            "",
            "On held-out pairs, the class's answer against the other:",
            table([heads, *map(_pair_row, shifts)]),
        ]
    if comparison.on_refining:
        lines += ["", printable(comparison.on_refining)]
    if same := sorted({f"{row.method} is {row.same_as}" for row in comparison.best if row.same_as}):
        lines += ["", printable(f"The same vectors were swept once: {', '.join(same)}.")]
    if comparison.roc:
        probes = [(row.method, row.layer, row.sentences, f"{row.auc:.3f}") for row in comparison.roc]
        lines += ["", table([("probe", "layer", "sentences", "AUC"), *probes])]
    lines.append(f"\nReport: {run / 'report.html'}")
    if usable := [verdict for verdict in comparison.verdicts if verdict.usable]:
        lines.append(f"Try next:\n  {printable(generate_command(run, usable[-1], comparison.protocol))}")
    return "\n".join(lines)


def _result_row(row: "Result", failures: Sequence[str]) -> list[str]:
    return [
        row.method,
        f"{row.strength:g} ({row.residual_share:.0%})" if row.strength else "",
        f"{row.good:.2f} [{row.good_low:.2f}, {row.good_high:.2f}]",
        *(f"{row.failures[name]:.2f}" for name in failures),
        "" if row.facts_kept is None else f"{round(row.facts_kept * row.facts_known)} of {row.facts_known}",
        "over budget" if row.over_budget else "",
    ]


def _pair_row(row: "PairShift") -> list[object]:
    change = f"{row.shift:+.2f} [{row.low:+.2f}, {row.high:+.2f}]"
    return [
        row.label,
        row.method,
        f"{row.strength:g}" if row.strength else "",
        row.pairs,
        change,
        f"{row.wrong_way:.0%}",
    ]
