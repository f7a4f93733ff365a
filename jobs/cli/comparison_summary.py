"""The comparison in a screenful."""

from pathlib import Path

from jobs.cli.console import table
from jobs.report.commands import generate_command
from jobs.report.comparison import Comparison
from jobs.wording import printable
from steering.evaluation.pairs import PairShift
from steering.evaluation.results import Result
from steering.evaluation.standard import FAILURES


def comparison_summary(run: Path, comparison: Comparison) -> str:
    kind = comparison.protocol.prompts[0]
    results = {(row.method, row.label): row for row in comparison.results if row.kind == kind.kind}
    lines = [
        f"\nGood answers to {len(kind.test)} {printable(kind.kind)} prompts, with the 95% interval, and why the others "
        "failed.\nA good answer is in the style, fluent, on the subject, and no refusal."
    ]
    for verdict in comparison.verdicts:
        label = verdict.label
        rows = [_row(results[method, label]) for method in comparison.methods if (method, label) in results]
        lines += ["", table([[label, "strength", "good", *FAILURES, "facts kept", ""], *rows]), printable(verdict.text)]
        if verdict.usable:
            lines.append(printable(f"Use {run / verdict.file} at strength {verdict.strength:g}."))
    if shifts := comparison.chosen_pairs:
        heads = ("class", "method", "strength", "pairs", "change in log-odds", "wrong way")
        lines += ["", "On held-out pairs, the class's answer against the other:", table([heads, *map(_shift, shifts)])]
    if comparison.on_reward:
        lines += ["", printable(comparison.on_reward)]
    if same := sorted({f"{row.method} is {row.same_as}" for row in comparison.best if row.same_as}):
        lines += ["", printable(f"The same vectors were swept once: {', '.join(same)}.")]
    if comparison.roc:
        probes = [(row.method, row.layer, row.sentences, f"{row.auc:.3f}") for row in comparison.roc]
        lines += ["", table([("probe", "layer", "sentences", "AUC"), *probes])]
    lines.append(f"\nReport: {run / 'report.html'}")
    if usable := [verdict for verdict in comparison.verdicts if verdict.usable]:
        lines.append(f"Try next:\n  {printable(generate_command(run, usable[-1], comparison.protocol))}")
    return "\n".join(lines)


def _row(row: Result) -> list[str]:
    return [
        row.method,
        f"{row.strength:g} ({row.residual_share:.0%})" if row.strength else "",
        f"{row.good:.2f} [{row.good_low:.2f}, {row.good_high:.2f}]",
        *(f"{row.failures[name]:.2f}" for name in FAILURES),
        "" if row.facts_kept is None else f"{round(row.facts_kept * row.facts_known)} of {row.facts_known}",
        "over budget" if row.over_budget else "",
    ]


def _shift(row: PairShift) -> list[object]:
    change = f"{row.shift:+.2f} [{row.low:+.2f}, {row.high:+.2f}]"
    return [
        row.label,
        row.method,
        f"{row.strength:g}" if row.strength else "",
        row.pairs,
        change,
        f"{row.wrong_way:.0%}",
    ]
