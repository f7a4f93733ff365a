"""Writing a study: `summary.csv`, `summary.tex`, `study.html` and its figures."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.parse import quote

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from jobs.compare.comparison import DRAWN_CLASSES
from jobs.compare.figures import Panel, caption, colours_for, drawn
from jobs.compare.report import as_addresses, templates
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

PAGE, TABLES, FIGURES = "study.html", ("summary.csv", "summary.tex"), "figures/good-by-*"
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
TEX_FIGURES = {"%": r"\%", "-": "$-$", "±": r"$\pm$"}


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
    ranked, summary = rankings(settings), summary_table(settings)
    study = Study(out, list(map(verdict, ranked.values())), summary, runs.table(), left_out)

    files, figures = dict[str, bytes](), {}
    for name, panels in _panels(settings, ranked).items():
        stem = FIGURES.replace("*", name.replace("_", "-"))
        wide, figures[name] = as_addresses(panels, min(len(panels), 2))
        files |= {f"{stem}.svg": wide, f"{stem}.pdf": drawn(panels, [min(len(panels), 2)], "pdf")[0]}
    header, cells = _cells(summary)
    page = (
        templates("jobs.study")
        .get_template(PAGE)
        .render(
            name=runs.folder.resolve().name,
            verdicts=list(zip(ranked, study.verdicts, strict=True)),
            figures=figures,
            header=header,
            cells=cells,
            words=header.index("seeds"),
            colours=colours_for(list(summary["method"])),
            settings=settings,
            links={name: _link(found.path / "report.html", runs.folder, out) for name, found in runs.found.items()},
            left_out={name: shared_message(reason, [str(runs.folder.resolve())]) for name, reason in left_out.items()},
        )
    )
    texts = {PAGE: page, TABLES[0]: "\ufeff" + as_text(summary), TABLES[1]: _booktabs(header, cells)}
    files = {name: text.encode(errors="replace") for name, text in texts.items()} | files
    _replace_study(out, files)
    return study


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
    """A link may name the runs' own folder, but none above it."""
    is_near = out.resolve().is_relative_to(runs.resolve().parent)
    if not is_near or not report.exists():
        return None
    return quote(os.fsencode(os.path.relpath(runs.resolve() / report.relative_to(runs), out.resolve())))


def _cells(summary: pd.DataFrame) -> tuple[list[str], list[list[str]]]:
    """The summary as a reader wants it. A setting is named once, in its first row."""

    def figure(row: dict[str, Any], name: str) -> str:
        spread = row.get(f"{name}_sd")
        return "" if row[name] is None else f"{row[name]:.2f}" + (f" ± {spread:.2f}" if spread is not None else "")

    names, cells, last = list(summary.columns[: summary.columns.get_loc("method")]), [], None
    for row in summary.astype(object).where(summary.notna(), None).to_dict("records"):
        setting = [shown(row[name]) for name in names]
        interval = "" if row["good"] is None else f"{row['good_low']:.2f} to {row['good_high']:.2f}"
        figures = [figure(row, "good"), interval, figure(row, "facts_kept"), figure(row, "seed_cosine")]
        cells.append(
            [
                *([""] * len(names) if setting == last else setting),
                row["method"],
                row["label"],
                str(row["seeds"]),
                *figures,
            ]
        )
        last = setting
    return [*names, "method", "class", "seeds", "good answers", "95% interval", "facts kept", "cosine of seeds"], cells


def _booktabs(header: list[str], cells: list[list[str]]) -> str:
    def line(row: list[str]) -> str:
        texts = [caption(cell, 200).translate(str.maketrans(TEX_ESCAPES)) for cell in row[:words]]
        return " & ".join([*texts, *(cell.translate(str.maketrans(TEX_FIGURES)) for cell in row[words:])]) + r" \\"

    words = header.index("seeds")
    lines = [r"% It needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{{'l' * words}{'r' * (len(header) - words)}}}"]
    lines += [r"\toprule", line(header)]
    for place, row in enumerate(cells):
        lines += [r"\midrule"] * (not place or any(row[: words - 2])) + [line(row)]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def _panels(settings: Sequence[StudyCondition], ranked: dict[int, list[MethodSummary]]) -> dict[str, list[Panel]]:
    """By varied setting, a panel for each class. Each value is shown by the setting that is most like the best one."""
    best_first = [entry.setting for entries in ranked.values() for entry in entries]
    labels = list(dict.fromkeys(label for own in best_first for label in own.labels))[:DRAWN_CLASSES]
    panels: dict[str, list[Panel]] = {}
    for name in settings[0].values if settings else ():
        for label in labels:
            having = [own for own in best_first if label in own.labels]
            nearest = sorted(having, key=lambda own: sum(own.values[key] != x for key, x in having[0].values.items()))
            by_value = {own.values[name]: own for own in reversed(nearest)}
            panels.setdefault(name, []).append(partial(_draw, name, label, by_value))
        if len({own.values[name] for own in best_first}) < 2:
            panels.pop(name, None)
    return panels


def _draw(name: str, label: str, by_value: dict[Any, StudyCondition], axes: Axes) -> None:
    values, colours = sorted(by_value, key=order), colours_for([*VECTORS, PROMPTED, UNSTEERED])
    places = [fmean(order(value)[0]) for value in values]  # several layers are drawn at their middle
    is_scale = np.isfinite(places).all() and (np.diff(places) > 0).all()
    places = places if is_scale else list(range(len(values)))
    seen: list[object] = []
    for number, (method, colour) in enumerate(colours.items()):
        goods = [by_value[value].good(method, [label]) for value in values]
        points = [(x, *over_seeds(good)) for x, good in zip(places, goods, strict=True) if good.size]
        if not points or (method == "activation-matched" and points in seen):  # it would hide `activation`
            continue
        seen.append(points)
        x, mean, low, high = np.array(points).T
        if method not in VECTORS:
            axes.plot(x, mean, "--_" if method == PROMPTED else ":_", color=colour, linewidth=1.3, label=method)
        elif is_scale:
            axes.plot(x, mean, "-o", color=colour, linewidth=1.6, label=method)
            axes.fill_between(x, low, high, color=colour, alpha=0.12, linewidth=0)
        else:  # a line would suggest that there is something between the values
            axes.errorbar(
                x + 0.06 * (number - 1.5), mean, (mean - low, high - mean), fmt="o", color=colour, label=method
            )
    ticks = [shown(own).rpartition("/")[2] for own in values]
    ticks = ticks if len(set(ticks)) == len(ticks) else [shown(own).removeprefix("./") for own in values]
    axes.set_xticks(places, [caption(own, max(8, 44 // len(values))) for own in ticks])
    axes.set(title=caption(label), xlabel=name, ylabel="good answers", ylim=(-0.04, 1.06))
