"""What the commands print when they are done: counts by class, style vectors, the verdict, and what to try next."""

import shlex
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING

from jobs.api import RunResult, Status
from jobs.cli.console import table
from jobs.run.folder import Run
from jobs.run.status import SentenceStatus, StageState, on_long_texts
from jobs.run.style_files import style_path
from jobs.wording import EXAMPLE_PROMPT, counted, duration, printable

if TYPE_CHECKING:
    from jobs.compare.comparison import Comparison, MethodRow
    from steering.evaluation.pairs import PairShift


def stages_text(stages: Sequence[StageState]) -> str:
    rows = [("stage", "state", "done", "time left")]
    for stage in stages:
        done = f"{stage.done:,} of {stage.total:,} {stage.unit}" if stage.unit and stage.total is not None else ""
        rows.append((stage.name, stage.state, done, duration(stage.seconds_left) if stage.seconds_left else ""))
    return table(rows)


def counts_text(status: Status) -> str:
    lines = []
    if status.max_loss:
        rows = [(label, c.kept, c.done, c.total) for label, c in status.classes.items()]
        counts = table([("class", "kept", "done", "total"), *rows, ("all", status.kept, status.done, status.total)])
        lines += [counts, "", f"A sentence is kept if its loss is under {status.max_loss:g}.", _pace("Trained", status)]
    if status.activations:
        lines.append(_pace("Recorded", status.activations))
    if status.held_out:
        lines.append(f"Held out, to judge and test the vectors: {counted(status.held_out, 'row')}.")
    if status.long_texts:
        lines.append(on_long_texts(status.long_texts))
    return "\n".join([*lines, *(f"The model ran on {path}." for path in status.paths)])


def print_summary(result: RunResult | list[RunResult]) -> None:
    """Of several workers, only the last prints."""
    if isinstance(result, RunResult):
        _print_run(result)
    elif done := [own for own in result if own.is_last]:
        rows = [(own.path.name, *attrgetter("kept", "done", "total")(own.status)) for own in done]
        print(table([("run", "kept", "done", "total"), *rows]))
        folder = done[0].path.parent
        print(f"\nTry next:\n  {shlex.join(['stylevec', 'results', str(folder), '--out', str(folder / 'study')])}")


def _print_run(result: RunResult) -> None:
    from jobs.run.methods import METHODS, REFINED
    from jobs.run.styles import improved_styles

    if not result.is_last:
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


def _pace(verb: str, stage: SentenceStatus) -> str:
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


def comparison_summary(folder: Path, comparison: "Comparison") -> str:
    from jobs.compare.comparison import generate_command

    lines = []
    for verdict in comparison.verdicts:
        lines += ["", printable(f"{verdict.label}: {verdict.text}")]
        if verdict.advises_vector:
            lines.append(printable(f"Its file is {folder / verdict.file}"))
        lines += ["", _methods_table(comparison.rows_toward(verdict.label)), *map(printable, verdict.cautions)]
    wanted = "in the style" if comparison.protocol.mode == "add" else "free of the style"
    lines += ["", f"A good answer is {wanted}, fluent, on the subject, and no refusal."]
    lines += ["A skill counts only the questions that the unsteered model gets right."]
    if shifts := comparison.chosen_pairs:
        heads = ("class", "method", "strength", "pairs", "change in log-odds", "wrong way")
        lines += ["", "On held-out pairs, the class's answer against the other:"]
        lines.append(table([heads, *map(_pair_row, shifts)]))
    lines.append(f"\nReport: {folder / 'report.html'}")
    if advised := [verdict for verdict in comparison.verdicts if verdict.advises_vector]:
        lines.append(
            f"Try next:\n  {printable(generate_command(str(folder / advised[-1].file), advised[-1], comparison))}"
        )
    return "\n".join(lines)


def _methods_table(rows: Sequence["MethodRow"]) -> str:
    from steering.evaluation.facts import SKILLS

    cells = [["method", "strength", "good answers", "chats", *SKILLS, ""]]
    for result, in_chats, remark in rows:
        strength = f"{result.strength:g}" if result.strength else ""
        chats = in_chats.good_count if in_chats else ""
        skills = [str(result.skills.get(skill, "")) for skill in SKILLS]
        cells.append([result.method, strength, result.good_count, chats, *skills, remark])
    return table(cells)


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
