"""The table of results for a folder of runs: a row for each run, method and class."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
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
UNSET_UNTIL_BEGUN = ("max_loss", "max_steps", "pooling")  # a run has these only once their stage has begun
# These are shown as the grid spells them. Any other may have been changed since, so the run's value is shown.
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
    """Return a digest of all that makes scores comparable.

    It covers a fitted judge's corpus as well as its name, and only the first kind of prompt, which alone is scored.
    """
    stored = run.manifest
    protocol = comparison.protocol
    judge = comparison.judges[0]
    writer = (stored.model_fingerprint or stored.model) if stored.has_written_rows else None
    corpus = (stored.corpus, stored.descriptions, writer) if judge.fitted_on else None
    names = (*COMPARISON_SETTINGS, "judge_labels", "budget", "facts")
    settings = [getattr(protocol, name) for name in names if name != "answer_only"]
    return short_digest([judge.name, corpus, protocol.labels, comparison.labels, protocol.prompts[0].test, settings])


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
        **{name: _joined_by_label(by_label) or None for name, by_label in texts.items()},
        "prompts": short_digest(protocol.prompts)[:8],
        "facts": short_digest(protocol.facts)[:8],
        "strengths": ",".join(strengths) or None,
        "judge": " ".join(judge.name for judge in comparison.judges),
        "classes": comparison.labels,
    }


@dataclass
class FoundRun:
    """What is known of one run in the folder, which may be unfinished, unreadable or not yet begun."""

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
        self.folder = folder
        self.by_name: dict[str, FoundRun] = {}
        for path, grid in sorted(_runs_in(folder).items()):
            self.by_name[path.relative_to(folder).as_posix()] = _read_or_mark_unreadable(path, folder, grid)
        if not self.by_name:
            raise InputError(f"There is no run in {folder}. Name a grid's --out, or any folder with runs in it.")
        runs = list(self.by_name.values())
        _unify_data_spellings(runs)
        for run in runs:
            run.settings = _with_grid_values(run.settings, run.grid)
        self._headers = _varied_headers(runs)

    def varied(self, run: FoundRun) -> dict[str, Any]:
        """Return the run's values of the settings that differ among the runs, named as in the grid."""
        return {header: run.settings.get(name) for name, header in self._headers.items()}

    def table(self) -> pd.DataFrame:
        rows = []
        for name, run in self.by_name.items():
            rows += [{"run": name, **self.varied(run), **row} for row in run.rows]
        return as_frame(rows, ["run", *self._headers.values(), *COLUMNS])


def _unify_data_spellings(runs: Sequence[FoundRun]) -> None:
    """Give runs with the same rows one value of `data`, however its path was typed."""
    spellings: dict[str, str] = {}
    for run in runs:
        if "corpus" in run.settings:
            run.settings["data"] = spellings.setdefault(run.settings["corpus"], run.settings["data"])


def _with_grid_values(stored: dict[str, Any], grid: dict[str, str]) -> dict[str, Any]:
    typed = {key.replace("-", "_"): text if key in LISTS else _number_or_text(text) for key, text in grid.items()}
    preferred = {name: value for name, value in typed.items() if name in AS_TYPED}
    return typed | stored | preferred


def _varied_headers(runs: Sequence[FoundRun]) -> dict[str, str]:
    """Return the column header of each setting that differs among the runs. A grid's keys come first."""
    grid_keys: dict[str, str] = {}
    setting_names: list[str] = []
    for run in runs:
        grid_keys |= {key.replace("-", "_"): key for key in run.grid}
        setting_names += run.settings.keys()

    headers = {}
    for name in dict.fromkeys([*grid_keys, *setting_names]):
        values = {run.settings[name] for run in runs if name in run.settings}
        if len(values) > 1:
            headers[name] = grid_keys.get(name, name)
    if "data" in headers or "classes" in headers:  # the digest is for runs that nothing else tells apart
        headers.pop("corpus", None)
    return headers


def as_frame(rows: Sequence[dict[str, Any]], columns: Sequence[str]) -> pd.DataFrame:
    """Return the rows as a table with nullable columns, so that integers stay integers beside missing values."""
    arrays = {}
    for column in columns:
        arrays[column] = pd.array([row.get(column) for row in rows])
    return pd.DataFrame(arrays)


def as_text(table: pd.DataFrame, line_end: str = "\r\n") -> str:
    """Return the table as CSV."""
    rows = table.astype(object).where(table.notna(), None).to_numpy().tolist()
    return as_csv([table.columns, *rows], line_end)


def _runs_in(folder: Path) -> dict[Path, dict[str, str]]:
    """Return each run's folder, with its values in a grid if it is part of one."""
    grid_values: dict[Path, dict[str, str]] = {}
    visited = set()
    for root, subfolders, files in os.walk(folder, followlinks=True):
        if manifest.NAME in files:
            grid_values.setdefault(Path(root), {})
            subfolders.clear()
            continue
        try:
            grid_values |= {Path(root, name): values for name, values in read_grid(Path(root)).items()}
        except InputError as error:
            log.warning("%s", error)
        real_path = os.path.realpath(root)
        if real_path in visited:  # links may form a cycle
            subfolders.clear()
        visited.add(real_path)
    return grid_values


def _read_or_mark_unreadable(path: Path, folder: Path, grid: dict[str, str]) -> FoundRun:
    try:
        with explaining_file_errors():
            return _read_run(path, folder, grid)
    except InputError as error:
        log.warning("%s", error)
        return FoundRun(path, grid, rows=[{"status": "unreadable"}], fault=f"unreadable: {error}")


def _read_run(path: Path, folder: Path, grid: dict[str, str]) -> FoundRun:
    failure = failure_file(path.absolute())
    fault = f"failed: {failure.read_text('utf-8', 'replace')}" if failure.exists() else None
    if not (path / manifest.NAME).exists():
        return FoundRun(path, grid, fault=fault or "not begun")

    run = Run.open(path)
    comparison = Comparison.load(path)
    unfinished = first_unfinished(states(run))
    if unfinished and not fault:
        fault = f"unfinished: {unfinished.name} is {unfinished.state}"
    has_scores = bool(comparison and comparison.answers)
    # A command may have failed before it could store what it asked of the run.
    is_finished = not unfinished and (has_scores or not fault)

    rows = list(_rows(run, comparison, folder, "finished" if is_finished else "unfinished"))
    found_run = FoundRun(path, grid, _settings(run, comparison), rows, fault=fault)
    if is_finished:
        found_run.settings["refined"] = bool(refinings(run))
        found_run.inputs = _inputs(run)
    if comparison and any(row.get("good") is not None for row in rows):
        found_run.judging = _judging(run, comparison)
        found_run.outcomes = comparison.outcomes()
    return found_run


def _settings(run: Run, comparison: Comparison | None) -> dict[str, Any]:
    stored = run.manifest
    values = {name: getattr(stored, name) for name in STORED_SETTINGS} | {"max_loss": stored.loss_filter}
    settings = {name: value for name, value in values.items() if value or name not in UNSET_UNTIL_BEGUN}
    settings |= {"data": " ".join(stored.sources), "classes": _labels(run), "corpus": stored.corpus[:8]}
    if stored.descriptions:
        settings["describe"] = _joined_by_label(stored.descriptions)
    if comparison:
        settings |= _comparison_settings(comparison)
    settings |= _refining_settings(run, comparison.protocol.ask if comparison else {})
    return {name: ",".join(map(str, value)) if isinstance(value, list) else value for name, value in settings.items()}


def _joined_by_label(texts: dict[str, str]) -> str:
    return " ".join(f"{label}={text}" for label, text in texts.items())


def _refining_settings(run: Run, compared_requests: dict[str, str]) -> dict[str, str | None]:
    """Return how the run's vectors were refined. A request is shown only if it differs from the comparison's."""
    by_label = refinings(run)
    if not by_label:
        return {}
    requests = set()
    for label, refining in by_label.items():
        if refining.request not in ("", compared_requests.get(label)):
            requests.add(f"{label}={refining.request}")
    values = {
        "teacher": {refining.teacher or "both" for refining in by_label.values()},
        "refine_from": {refining.started_from for refining in by_label.values()},
        "refine_prompts": {refining.prompts_digest for refining in by_label.values()},
        "refine_ask": requests,
    }
    return {name: " ".join(sorted(texts)).strip() or None for name, texts in values.items()}


def _inputs(run: Run) -> str:
    """Return a digest of what changes a run's answers by its content: the weights, and each later stage's settings."""
    settings = []
    for stage in (REFINING, COMPARING):
        records = Ledger.read(run, stage).finished
        settings.append({unit: finished.settings for unit, finished in records.items()})
    return short_digest([run.manifest.model_fingerprint, settings])


def _rows(run: Run, comparison: Comparison | None, folder: Path, status: str) -> Iterator[dict[str, Any]]:
    tallies = {stage: tally(run, stage) for stage in run.stages}
    styles = read_styles(run.path)
    scores = _scores(comparison) if comparison else {}
    first_stages = {method.name: method.needs[0] for method in methods_of(run)}
    scored_styles = [styles.get(method, {}).get(label) for method, label in scores]
    if not all(style.is_compared for style in scored_styles if style):
        scores = {}  # a vector was made since the comparison

    scored_methods = [method for method, _ in scores]
    for method in dict.fromkeys([*first_stages, *styles, *scored_methods]):
        stage = first_stages.get(method)
        class_counts = {} if stage is None else tallies[stage].classes
        for label in _labels(run):
            row: dict[str, Any] = {"status": status, "method": method, "label": label}
            counts = class_counts.get(label)
            if counts:
                kept = counts.kept if stage is SentenceStage.TRAINING else None
                row |= {"total": counts.total, "done": counts.done, "kept": kept}
            style = styles.get(method, {}).get(label)
            if style:
                file = style_path(run.path, method, label).relative_to(folder).as_posix()
                row |= {"file": file, "sentences": style.count or None, "residual_share": style.residual_share or None}
            if style or stage is None:
                row |= scores.get((method, label), {})
            yield row


def _labels(run: Run) -> list[str]:
    return list(known_classes(run).values())


def _number_or_text(text: str) -> Any:
    with suppress(ValueError):
        if text.lstrip("-").isdecimal():
            return int(text)
        if "." in text or "e-" in text:
            return float(text)
    return text
