"""What the commands print when they are done: counts by class, style vectors, the verdict, and what to try next."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jobs.api import RunResult, Status
from jobs.cli.console import table
from jobs.run.folder import Run
from jobs.run.status import SentenceStatus, StageState, long_texts_notice
from jobs.run.style_files import style_path
from jobs.wording import EXAMPLE_PROMPT, counted, printable
from steering.progress import duration

if TYPE_CHECKING:
    from jobs.compare.comparison import Comparison, MethodRow
    from steering.evaluation.pairs import PairShift
    from steering.style import StyleVector


def stages_text(stages: Sequence[StageState]) -> str:
    rows = [("stage", "state", "done", "time left")]
    for stage in stages:
        done = f"{stage.done:,} of {stage.total:,} {stage.unit}" if stage.unit and stage.total is not None else ""
        time_left = duration(stage.seconds_left) if stage.seconds_left else ""
        rows.append((stage.name, stage.state, done, time_left))
    in_all = sum(stage.seconds_left or 0 for stage in stages)
    if in_all:
        rows.append(("all", "", "", duration(in_all)))
    return table(rows)


def counts_text(status: Status) -> str:
    lines = []
    if status.max_loss:
        rows = [(label, counts.kept, counts.done, counts.total) for label, counts in status.classes.items()]
        rows.append(("all", status.kept, status.done, status.total))
        lines += [table([("class", "kept", "done", "total"), *rows]), ""]
        lines.append(f"A sentence is kept if its loss is under {status.max_loss:g}.")
        lines.append(_pace("Trained", status))
    if status.activations:
        lines.append(_pace("Recorded", status.activations))
    if status.held_out:
        lines.append(f"Held out, to judge and test the vectors: {counted(status.held_out, 'row')}.")
    if status.long_texts:
        lines.append(long_texts_notice(status.long_texts))
    lines += [f"The model ran on {path}." for path in status.paths]
    return "\n".join(lines)


def print_summary(result: RunResult | list[RunResult]) -> None:
    """Print the summary of a run, or of a grid of runs. Of several workers on one run, only the last prints it."""
    if isinstance(result, list):
        finished = [run for run in result if run.is_last]
        if finished:
            _print_grid(finished)
    elif result.is_last:
        _print_run(result)


def _print_grid(runs: Sequence[RunResult]) -> None:
    rows = [(run.path.name, run.status.kept, run.status.done, run.status.total) for run in runs]
    print(table([("run", "kept", "done", "total"), *rows]))
    folder = runs[0].path.parent
    command = ["stylevec", "results", str(folder), "--out", str(folder / "study")]
    print(f"\nTry next:\n  {shlex.join(command)}")


def _print_run(result: RunResult) -> None:
    from jobs.run.methods import METHODS

    print(counts_text(result.status))
    styles = result.styles
    styles_by_file = {}
    for method in METHODS:
        for label, style in styles.get(method, {}).items():
            styles_by_file[style_path(result.path, method, label)] = style
    if styles_by_file:
        print(f"\nStyle vectors in {result.path / 'styles'}")
        print(_styles_table(styles_by_file))

    if result.comparison:
        print(comparison_summary(result.path, result.comparison))
    elif styles_by_file:
        first_method = next(iter(styles_by_file.values())).method
        print(_next_steps(result.path, styles, first_method))


def _styles_table(styles_by_file: Mapping[Path, "StyleVector"]) -> str:
    rows: list[Sequence[object]] = [("file", "sentences", "share of the residual", "")]
    for file, style in styles_by_file.items():
        remark = "" if style.complete else "(unfinished run)"
        rows.append((f"{style.method}/{file.name}", style.count, f"{style.residual_share:.1%}", remark))
    return table(rows)


def _next_steps(folder: Path, styles: Mapping[str, Mapping[str, "StyleVector"]], fallback_method: str) -> str:
    """Return the commands to try on a run with no comparison. They use a refined vector if one is recommended."""
    from jobs.run.methods import REFINED
    from jobs.run.styles import improved_styles

    run = Run.open(folder)
    improved = improved_styles(run)
    commands = []
    if improved:
        method = REFINED.name
        labels = list(improved)
    else:
        method = fallback_method
        labels = list(styles[method])
        commands.append(["stylevec", "run", "--out", str(folder)])
    styled_labels = [label for label in labels if label != run.neutral] or labels
    vector_file = style_path(folder, method, styled_labels[-1])
    commands.append(["stylevec", "generate", EXAMPLE_PROMPT, "--vector", str(vector_file)])
    return "\nTry next:\n" + "\n".join(f"  {shlex.join(command)}" for command in commands)


def _pace(verb: str, stage: SentenceStatus) -> str:
    text = f"{verb} {stage.done:,} of {stage.total:,} sentences"
    if stage.rate:
        text += f" in {duration(stage.seconds)}, {stage.rate:.1f} a second"
    if not stage.complete:
        text += "; unfinished"
        if stage.seconds_left:
            text += f", about {duration(stage.seconds_left)} left"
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
        strength = f"{style.strength:g}" if style.usable else "none usable"
        rows.append((label, strength, remark))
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
    shifts = comparison.chosen_pairs
    if shifts:
        header = ("class", "method", "strength", "pairs", "change in log-odds", "wrong way")
        lines += ["", "On held-out pairs, the class's answer against the other:"]
        lines.append(table([header, *map(_pair_row, shifts)]))
    lines.append(f"\nReport: {folder / 'report.html'}")
    advised = [verdict for verdict in comparison.verdicts if verdict.advises_vector]
    if advised:
        command = generate_command(str(folder / advised[-1].file), advised[-1], comparison)
        lines.append(f"Try next:\n  {printable(command)}")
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
    strength = f"{row.strength:g}" if row.strength else ""
    change = f"{row.shift:+.2f} [{row.low:+.2f}, {row.high:+.2f}]"
    return [row.label, row.method, strength, row.pairs, change, f"{row.wrong_way:.0%}"]
