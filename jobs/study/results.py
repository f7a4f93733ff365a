"""The table of results for a folder of runs: a row for each run, method and class."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from jobs.compare.comparison import Comparison, Outcomes, rounded
from jobs.run import manifest
from jobs.run.files import short_digest
from jobs.run.folder import Run, known_classes
from jobs.run.ledger import Ledger
from jobs.run.methods import methods_of
from jobs.run.status import first_unfinished, tally
from jobs.run.style_files import style_path
from jobs.run.styles import read_styles, refinings
from jobs.run.units import COMPARING, REFINING
from jobs.settings import SentenceStage
from jobs.wording import as_csv
from jobs.work.grid import failure_file, read_grid
from jobs.work.pipeline import states
from steering.errors import InputError
from steering.evaluation.class_names import default_request
from steering.files import explaining_file_errors

log = logging.getLogger(__name__)

COMPARISON_SETTINGS = (
    "max_new_tokens",
    "system",
    "prompt_template",
    "embedding_model",
    "answer_only",
    "thinking",
    "mode",
)
SCORES = (
    "good",
    "good_low",
    "good_high",
    "facts_kept",
    "strength",
    "style",
    "low",
    "high",
    "perplexity",
    "distinct_pairs",
    "relevance",
)

STORED_SETTINGS = (
    "model",
    "revision",
    "dtype",
    "layers",
    "recipe",
    "recipe_version",
    "seed",
    "limit",
    "max_chars",
    "whole_texts",
    "hold_out",
    "max_steps",
    "pooling",
    "activation_limit",
)
# A grid's own words show these best. Any other may have been changed since, so the run's value is shown.
AS_TYPED = ("model", "revision", "dtype", "data", "prompts", "facts", "classes", "judge", "ask", "contrast")
LISTS = ("layers", "strengths")
COUNTS = ("total", "done", "kept", "sentences")
COLUMNS = (
    "status",
    "method",
    "label",
    *COUNTS,
    "residual_share",
    *SCORES,
    "usable",
    "favoured",
    "file",
)


def _scores(comparison: Comparison) -> dict[tuple[str, str], dict[str, Any]]:
    """Return the scores on the prompts that decide, by method and label."""
    favoured = {(verdict.favoured, verdict.label) for verdict in comparison.verdicts if verdict.usable}
    usable = {(vector.method, vector.label): vector.is_usable for vector in comparison.best}
    scores = {}
    for result in comparison.results:
        if result.kind == comparison.protocol.kinds[0]:
            key = (result.method, result.label)
            figures = rounded({name: getattr(result, name) for name in SCORES})
            scores[key] = figures | {"usable": usable.get(key), "favoured": key in favoured}
    for vector in comparison.best:
        if vector.same_as:  # equal vectors were swept once
            scores[vector.method, vector.label] = scores[vector.same_as, vector.label] | {"favoured": False}
    return scores


def _judging(run: Run, comparison: Comparison) -> str:
    """A fitted judge is as much its corpus as its name. Only the first kind of prompt is scored."""
    manifest, protocol, judge = run.manifest, comparison.protocol, comparison.judges[0]
    writer = (manifest.model_fingerprint or manifest.model) if manifest.has_written_rows else None
    corpus = (manifest.corpus, manifest.descriptions, writer) if judge.fitted_on else None
    names = (*COMPARISON_SETTINGS, "judge_labels", "budget", "facts")
    asking = [getattr(protocol, name) for name in names if name != "answer_only"]
    return short_digest([judge.name, corpus, protocol.labels, comparison.labels, protocol.prompts[0].test, asking])


def _comparison_settings(comparison: Comparison) -> dict[str, Any]:
    """Prompts and facts are shown by a digest, and texts for a class only where they are not the default."""
    protocol = comparison.protocol
    strengths = [f"{strength:g}" for strength in protocol.strengths or ()]
    strengths += [f"{100 * share:g}%" for share in protocol.shares or ()]
    texts = {
        "ask": {label: text for label, text in protocol.ask.items() if text != default_request(label)},
        "contrast": {label: text for label, text in protocol.contrast.items() if text != label},
        "judge_labels": protocol.judge_labels,
    }
    return {
        **{name: getattr(protocol, name) for name in COMPARISON_SETTINGS},
        **{name: " ".join(map("=".join, by_label.items())) or None for name, by_label in texts.items()},
        "prompts": short_digest(protocol.prompts)[:8],
        "facts": short_digest(protocol.facts)[:8],
        "strengths": ",".join(strengths) or None,
        "judge": " ".join(judge.name for judge in comparison.judges),
        "classes": comparison.labels,
    }


@dataclass
class Found:
    path: Path
    grid: dict[str, str]  # by the grid's own keys
    settings: dict[str, Any] = field(default_factory=dict)  # those that the run has stored so far
    rows: list[dict[str, Any]] = field(default_factory=lambda: [{"status": "unfinished"}])
    judging: str | None = None  # a digest of all that makes scores comparable, if it has scores
    fault: str | None = None
    inputs: str = ""  # a digest of the contents that its settings only name
    outcomes: Outcomes = field(default_factory=dict)

    @property
    def is_finished(self) -> bool:
        return bool(self.rows) and self.rows[0]["status"] == "finished"


class Runs:
    """The runs in a folder, by their paths from it."""

    def __init__(self, folder: Path) -> None:
        paths = sorted(_runs_in(folder).items())
        self.folder, self.found = (
            folder,
            {path.relative_to(folder).as_posix(): _read(path, folder, grid) for path, grid in paths},
        )
        if not (runs := list(self.found.values())):
            raise InputError(f"There is no run in {folder}. Name a grid's --out, or any folder with runs in it.")
        headers = {key.replace("-", "_"): key for run in runs for key in run.grid}
        spellings: dict[str, str] = {}
        for run in runs:
            if "corpus" in run.settings:  # the same rows are one setting, however their path was typed
                run.settings["data"] = spellings.setdefault(run.settings["corpus"], run.settings["data"])
            typed = {key.replace("-", "_"): text if key in LISTS else _number(text) for key, text in run.grid.items()}
            run.settings = typed | run.settings | {name: text for name, text in typed.items() if name in AS_TYPED}
        names = dict.fromkeys([*headers, *(name for run in runs for name in run.settings)])
        varied = [name for name in names if len({run.settings[name] for run in runs if name in run.settings}) > 1]
        if {"data", "classes"} & set(varied):  # the digest is for runs that nothing else tells apart
            varied = [name for name in varied if name != "corpus"]
        self._headers = {name: headers.get(name, name) for name in varied}

    def varied(self, run: Found) -> dict[str, Any]:
        """Its values of the settings that differ among the runs, named as in the grid."""
        return {header: run.settings.get(name) for name, header in self._headers.items()}

    def table(self) -> pd.DataFrame:
        rows = [{"run": name, **self.varied(run), **row} for name, run in self.found.items() for row in run.rows]
        columns = ["run", *self._headers.values(), *COLUMNS]
        return pd.DataFrame({column: pd.array([row.get(column) for row in rows]) for column in columns})


def as_text(table: pd.DataFrame, line_end: str = "\r\n") -> str:
    """As CSV."""
    return as_csv([table.columns, *table.astype(object).where(table.notna(), None).to_numpy().tolist()], line_end)


def _runs_in(folder: Path) -> dict[Path, dict[str, str]]:
    """Each run's folder, with its values in a grid."""
    found: dict[Path, dict[str, str]] = {}
    seen = set()
    for root, folders, files in os.walk(folder, followlinks=True):
        if manifest.NAME in files:
            found.setdefault(Path(root), {})
        else:
            try:
                found |= {Path(root, name): values for name, values in read_grid(Path(root)).items()}
            except InputError as error:
                log.warning("%s", error)
        if manifest.NAME in files or (real := os.path.realpath(root)) in seen:
            folders.clear()
        else:
            seen.add(real)
    return found


def _read(path: Path, folder: Path, grid: dict[str, str]) -> Found:
    try:
        with explaining_file_errors():
            failure = failure_file(path.absolute())
            fault = f"failed: {failure.read_text('utf-8', 'replace')}" if failure.exists() else None
            if not (path / manifest.NAME).exists():
                return Found(path, grid, fault=fault or "not begun")
            run = Run.open(path)
            comparison = Comparison.load(path)
            unfinished = first_unfinished(states(run))
            if unfinished and not fault:
                fault = f"unfinished: {unfinished.name} is {unfinished.state}"
            has_scores = bool(comparison and comparison.answers)
            # A command may have failed before it could store what it asked of the run.
            is_finished = not unfinished and (has_scores or not fault)
            rows = list(_rows(run, comparison, folder, "finished" if is_finished else "unfinished"))
            found = Found(path, grid, _settings(run, comparison), rows, fault=fault)
            if is_finished:
                found.settings["refined"] = bool(refinings(run))
                found.inputs = _inputs(run)
            if comparison and any(row.get("good") is not None for row in rows):
                found.judging = _judging(run, comparison)
                found.outcomes = comparison.outcomes()
            return found
    except InputError as error:
        log.warning("%s", error)
        return Found(path, grid, rows=[{"status": "unreadable"}], fault=f"unreadable: {error}")


def _settings(run: Run, comparison: Comparison | None) -> dict[str, Any]:
    own = run.manifest
    values = {name: getattr(own, name) for name in STORED_SETTINGS} | {"max_loss": own.loss_filter}
    begun = {name: value for name, value in values.items() if value or name not in ("max_loss", "max_steps", "pooling")}
    begun |= {"data": " ".join(own.sources), "classes": _labels(run), "corpus": own.corpus[:8]}
    begun |= {"describe": " ".join(map("=".join, own.descriptions.items()))} if own.descriptions else {}
    if comparison:
        begun |= _comparison_settings(comparison)
    begun |= _refining_settings(run, comparison.protocol.ask if comparison else {})
    return {name: ",".join(map(str, x)) if isinstance(x, list) else x for name, x in begun.items()}


def _refining_settings(run: Run, compared: dict[str, str]) -> dict[str, str | None]:
    """Requests are shown only where they are not the comparison's."""
    made = refinings(run)
    values = {
        "teacher": {own.teacher or "both" for own in made.values()},
        "refine_from": {own.started_from for own in made.values()},
        "refine_prompts": {own.prompts_digest for own in made.values()},
        "refine_ask": {
            f"{key}={own.request}" for key, own in made.items() if own.request not in ("", compared.get(key))
        },
    }
    return {name: " ".join(sorted(own)).strip() or None for name, own in values.items() if made}


def _inputs(run: Run) -> str:
    """Return a digest of what changes a run's answers by its content: the weights, and each later stage's settings."""
    stages = [Ledger.read(run, name).finished for name in (REFINING, COMPARING)]
    settings = [{unit: finished.settings for unit, finished in stage.items()} for stage in stages]
    return short_digest([run.manifest.model_fingerprint, settings])


def _rows(run: Run, comparison: Comparison | None, folder: Path, status: str) -> Iterator[dict[str, Any]]:
    tallies = {stage: tally(run, stage) for stage in run.stages}
    styles = read_styles(run.path)
    scores = _scores(comparison) if comparison else {}
    stages = {method.name: method.needs[0] for method in methods_of(run)}
    if not all(style.is_compared for name, label in scores if (style := styles.get(name, {}).get(label))):
        scores = {}  # a vector was made since the comparison
    for method in dict.fromkeys([*stages, *styles, *(method for method, _ in scores)]):
        for label in _labels(run):
            row: dict[str, Any] = {"status": status, "method": method, "label": label}
            if method in stages and (counts := tallies[stages[method]].classes.get(label)):
                row |= {
                    "total": counts.total,
                    "done": counts.done,
                    "kept": counts.kept if stages[method] is SentenceStage.TRAINING else None,
                }
            if style := styles.get(method, {}).get(label):
                file = style_path(run.path, method, label).relative_to(folder).as_posix()
                row |= {"file": file, "sentences": style.count or None, "residual_share": style.residual_share or None}
            yield row | (scores.get((method, label), {}) if style or method not in stages else {})


def _labels(run: Run) -> list[str]:
    return list(known_classes(run).values())


def _number(text: str) -> Any:
    try:
        return int(text) if text.lstrip("-").isdecimal() else float(text) if "." in text or "e-" in text else text
    except ValueError:
        return text
