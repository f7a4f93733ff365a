"""Writing a study: `summary.csv`, `summary.tex`, `study.html` and its figures."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.parse import quote

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from jobs.compare.comparison import DRAWN_CLASSES
from jobs.compare.figures import Panel, caption, colours_for, draw_figures
from jobs.compare.report import figure_and_data_urls
from jobs.compare.templates import templates
from jobs.run import manifest
from jobs.settings.groups import VECTORS
from jobs.sharing import shared_message
from jobs.study.results import Runs, as_text
from jobs.study.summary import (
    MethodSummary,
    StudyCondition,
    order,
    rankings,
    settings_of,
    shown,
    summary_table,
    verdict,
)
from steering.errors import InputError
from steering.evaluation.baselines import PROMPTED, UNSTEERED
from steering.evaluation.intervals import over_seeds
from steering.files import atomic_write

PAGE = "study.html"
CSV_TABLE = "summary.csv"
TEX_TABLE = "summary.tex"
FIGURES = "figures/good-by-*"
RECORD = ".study-files"  # the digests of the files that a study wrote
TEX_ESCAPES = {char: f"\\{char}" for char in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    **{char: f"{{{char}}}" for char in '[*-`"'},  # after a row's end, or as a ligature, these would be markup
}
TEX_NUMBER_ESCAPES = {"%": r"\%", "-": "$-$", "±": r"$\pm$"}


@dataclass(frozen=True)
class Study:
    """What `stylevec results --out` writes.

    Attributes:
        path: The study's folder.
        verdicts: Which setting is best, once for each way in which runs were judged.
        summary: The content of `summary.csv`.
        runs: The table of results, with a row for each run, method and class.
        left_out: By run, why it is in no mean.
    """

    path: Path
    verdicts: list[str]
    summary: pd.DataFrame
    runs: pd.DataFrame
    left_out: dict[str, str]


def write_study(runs: Runs, out: Path) -> Study:
    if out.is_file():
        raise InputError(f"--out {out} is a file. Name a folder for the study.")
    if (out / manifest.NAME).exists():
        raise InputError(f"--out {out} is a run. Name another folder for the study.")
    settings, left_out = settings_of(runs)
    ranked = rankings(settings)
    summary = summary_table(settings)
    verdicts = [verdict(ranking) for ranking in ranked.values()]
    study = Study(out, verdicts, summary, runs.table(), left_out)

    figure_files, figures = _figures(settings, ranked)
    header, cells = _cells(summary)
    template = templates("jobs.study").get_template(PAGE)
    page = template.render(
        name=runs.folder.resolve().name,
        verdicts=list(zip(ranked, verdicts, strict=True)),
        figures=figures,
        header=header,
        cells=cells,
        words=header.index("seeds"),
        colours=colours_for(list(summary["method"])),
        settings=settings,
        links={name: _link(run.path / "report.html", runs.folder, out) for name, run in runs.by_name.items()},
        left_out={name: shared_message(reason, [str(runs.folder.resolve())]) for name, reason in left_out.items()},
    )
    texts = {PAGE: page, CSV_TABLE: "\ufeff" + as_text(summary), TEX_TABLE: _booktabs(header, cells)}
    text_files = {name: text.encode(errors="replace") for name, text in texts.items()}
    _replace_study(out, text_files | figure_files)
    return study


def _figures(
    settings: Sequence[StudyCondition], ranked: dict[int, list[MethodSummary]]
) -> tuple[dict[str, bytes], dict[str, dict[str, str]]]:
    """Return the figures' files by name, and their data addresses for the page by varied setting."""
    files = {}
    addresses = {}
    for name, panels in _panels(settings, ranked).items():
        stem = FIGURES.replace("*", name.replace("_", "-"))
        columns = min(len(panels), 2)
        files[f"{stem}.svg"], addresses[name] = figure_and_data_urls(panels, columns)
        files[f"{stem}.pdf"] = draw_figures(panels, [columns], "pdf")[0]
    return files, addresses


def _replace_study(out: Path, files: dict[str, bytes]) -> None:
    """Write the files, and delete an earlier study's other figures. A file is ours if the record has its digest."""
    record = out / RECORD
    recorded = record.read_text("ascii", "replace").split() if record.exists() else []
    present = {*out.glob(FIGURES), *(out / name for name in files if (out / name).exists())}
    digests = {path: _digest(path.read_bytes()) for path in present if path.is_file()}
    ours = {path: digest for path, digest in digests.items() if digest in recorded}
    for name in files:
        if out / name in present and out / name not in ours:
            raise InputError(
                f"{out / name} is not known to be a study's, or has been changed since, so nothing was written. "
                "Move that file away, or name another folder with --out."
            )

    # The record comes first and keeps the earlier digests, so a study that is stopped midway can be written again.
    with atomic_write(record) as file:
        file.write("\n".join([*ours.values(), *map(_digest, files.values())]).encode())
    for name, content in files.items():
        with atomic_write(out / name) as file:
            file.write(content)
    for path in ours.keys() - {out / name for name in files}:
        path.unlink(missing_ok=True)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _link(report: Path, runs: Path, out: Path) -> str | None:
    """Return a relative link to a run's report, unless it would name a folder above the runs' own."""
    is_near = out.resolve().is_relative_to(runs.resolve().parent)
    if not is_near or not report.exists():
        return None
    return quote(os.fsencode(os.path.relpath(runs.resolve() / report.relative_to(runs), out.resolve())))


def _cells(summary: pd.DataFrame) -> tuple[list[str], list[list[str]]]:
    """Return the summary's header and rows as formatted text. A setting is named only in its first row."""
    setting_columns = list(summary.columns[: summary.columns.get_loc("method")])
    header = [*setting_columns, "method", "class", "seeds"]
    header += ["good answers", "95% interval", "facts kept", "cosine of seeds"]

    cells = []
    previous_setting = None
    for row in summary.astype(object).where(summary.notna(), None).to_dict("records"):
        setting = [shown(row[name]) for name in setting_columns]
        setting_cells = [""] * len(setting) if setting == previous_setting else setting
        interval = "" if row["good"] is None else f"{row['good_low']:.2f} to {row['good_high']:.2f}"
        numbers = [_mean_cell(row, "good"), interval, _mean_cell(row, "facts_kept"), _mean_cell(row, "seed_cosine")]
        cells.append([*setting_cells, row["method"], row["label"], str(row["seeds"]), *numbers])
        previous_setting = setting
    return header, cells


def _mean_cell(row: dict[str, Any], column: str) -> str:
    mean = row[column]
    spread = row.get(f"{column}_sd")
    if mean is None:
        return ""
    if spread is None:
        return f"{mean:.2f}"
    return f"{mean:.2f} ± {spread:.2f}"


def _booktabs(header: list[str], cells: list[list[str]]) -> str:
    text_columns = header.index("seeds")
    setting_columns = text_columns - 2  # the method and the class follow them
    alignment = "l" * text_columns + "r" * (len(header) - text_columns)

    def tex_row(row: list[str]) -> str:
        texts = [caption(cell, 200).translate(str.maketrans(TEX_ESCAPES)) for cell in row[:text_columns]]
        numbers = [cell.translate(str.maketrans(TEX_NUMBER_ESCAPES)) for cell in row[text_columns:]]
        return " & ".join(texts + numbers) + r" \\"

    lines = [r"% It needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", tex_row(header)]
    for index, row in enumerate(cells):
        opens_setting = index == 0 or any(row[:setting_columns])
        if opens_setting:
            lines.append(r"\midrule")
        lines.append(tex_row(row))
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def _panels(settings: Sequence[StudyCondition], ranked: dict[int, list[MethodSummary]]) -> dict[str, list[Panel]]:
    """Return a panel for each class, by the name of each varied setting."""
    best_first = []
    for ranking in ranked.values():
        best_first += [entry.setting for entry in ranking]
    all_labels = chain.from_iterable(setting.labels for setting in best_first)
    labels = list(dict.fromkeys(all_labels))[:DRAWN_CLASSES]
    if not labels:
        return {}

    panels: dict[str, list[Panel]] = {}
    for name in settings[0].values:
        if len({setting.values[name] for setting in best_first}) < 2:
            continue
        panels[name] = []
        for label in labels:
            with_label = [setting for setting in best_first if label in setting.labels]
            panels[name].append(partial(_draw, name, label, _nearest_to_best(name, with_label)))
    return panels


def _nearest_to_best(name: str, best_first: Sequence[StudyCondition]) -> dict[Any, StudyCondition]:
    """Return, for each value of one varied setting, the condition that is otherwise most like the best one."""
    best = best_first[0]

    def differences(setting: StudyCondition) -> int:
        return sum(setting.values[key] != value for key, value in best.values.items())

    nearest_first = sorted(best_first, key=differences)
    return {setting.values[name]: setting for setting in reversed(nearest_first)}


def _draw(name: str, label: str, by_value: dict[Any, StudyCondition], axes: Axes) -> None:
    values = sorted(by_value, key=order)
    colours = colours_for([*VECTORS, PROMPTED, UNSTEERED])
    positions = [fmean(order(value)[0]) for value in values]  # several layers are drawn at their middle
    is_scale = np.isfinite(positions).all() and (np.diff(positions) > 0).all()
    if not is_scale:
        positions = list(range(len(values)))

    drawn_curves: list[object] = []
    for number, (method, colour) in enumerate(colours.items()):
        goods = [by_value[value].good(method, [label]) for value in values]
        points = [(x, *over_seeds(good)) for x, good in zip(positions, goods, strict=True) if good.size]
        if not points or (method == "activation-matched" and points in drawn_curves):  # it would hide `activation`
            continue
        drawn_curves.append(points)
        x, mean, low, high = np.array(points).T
        if method not in VECTORS:
            axes.plot(x, mean, "--_" if method == PROMPTED else ":_", color=colour, linewidth=1.3, label=method)
        elif is_scale:
            axes.plot(x, mean, "-o", color=colour, linewidth=1.6, label=method)
            axes.fill_between(x, low, high, color=colour, alpha=0.12, linewidth=0)
        else:  # a line would suggest that there is something between the values
            offset = 0.06 * (number - 1.5)
            axes.errorbar(x + offset, mean, (mean - low, high - mean), fmt="o", color=colour, label=method)

    ticks = [shown(value).rpartition("/")[2] for value in values]
    if len(set(ticks)) < len(ticks):
        ticks = [shown(value).removeprefix("./") for value in values]
    tick_width = max(8, 44 // len(values))
    axes.set_xticks(positions, [caption(tick, tick_width) for tick in ticks])
    axes.set(title=caption(label), xlabel=name, ylabel="good answers", ylim=(-0.04, 1.06))
