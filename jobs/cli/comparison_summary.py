"""The comparison in a screenful."""

from pathlib import Path

from jobs.cli.console import table
from jobs.report.commands import generate_command
from jobs.report.comparison import Comparison
from jobs.wording import printable
from steering.evaluation.results import Result


def comparison_summary(run: Path, comparison: Comparison) -> str:
    kinds = comparison.protocol.kinds
    results = {(row.method, row.label, row.kind): row for row in comparison.results}
    lines = [
        f"\nStyle is from 0 to 1, with its 95% interval. The last three columns are of {printable(kinds[0])} prompts."
    ]
    for verdict in comparison.verdicts:
        label = verdict.label
        rows = [[label, "strength", *kinds, "perplexity", "distinct", "relevance", ""]]
        for method in comparison.methods:
            if (method, label, kinds[0]) in results:
                rows.append(_row([results[method, label, kind] for kind in kinds]))
        advice = f"Use {run / verdict.file} at strength {verdict.strength:g}."
        lines += ["", table(rows), printable(verdict.text), printable(advice)]
    if same := sorted({f"{row.method} is {row.same_as}" for row in comparison.best if row.same_as}):
        lines += ["", printable(f"The same vectors were swept once: {', '.join(same)}.")]
    if comparison.roc:
        probes = [(row.method, row.layer, row.sentences, f"{row.auc:.3f}") for row in comparison.roc]
        lines += ["", table([("probe", "layer", "sentences", "AUC"), *probes])]
    command = generate_command(run, comparison.verdicts[-1], comparison.protocol)
    return "\n".join([*lines, f"\nReport: {run / 'report.html'}", f"Try next:\n  {printable(command)}"])


def _row(by_kind: list[Result]) -> list[str]:
    row = by_kind[0]
    return [
        row.method,
        f"{row.strength:g} ({row.residual_share:.0%})" if row.strength else "",
        *(f"{own.style:.2f} [{own.low:.2f}, {own.high:.2f}]" for own in by_kind),
        f"{row.perplexity:.1f}",
        f"{row.distinct_pairs:.0%}",
        f"{row.relevance:.2f}",
        "over budget" if row.over_budget else "",
    ]
