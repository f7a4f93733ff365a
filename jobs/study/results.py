"""The table of results for a folder of runs: a row for each run, method and class."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from jobs.compare.comparison import reading_json
from jobs.run import manifest
from jobs.run.checkpoints import REFINING
from jobs.run.folder import COMPARING, COMPARISON_CACHE, Run, known_classes
from jobs.run.methods import methods_of
from jobs.run.status import tally
from jobs.run.styles import read_styles, refinings, style_path
from jobs.settings import Stage
from jobs.wording import as_csv
from jobs.work.grid import failure_file, read_grid
from steering.errors import InputError
from steering.evaluation.baselines import default_request
from steering.files import explaining_file_errors

log = logging.getLogger(__name__)

COMPARISON_SETTINGS = ("max_new_tokens", "system", "prompt_template", "embedding_model", "answer_only", "thinking")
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


def read_comparison(run: Run) -> dict[str, Any]:
    """Its settings, and its scores on the prompts that decide, by method and label."""
    with reading_json(run.path) as values:
        if not values:
            return {}
        protocol, verdicts = values["protocol"], [own for own in values["verdicts"] if own["usable"]]
        favoured = {(own["favoured"], own["label"]) for own in verdicts}
        usable = {(row["method"], row["label"]): row["within_budget"] and row["helps"] for row in values["best"]}
        scores = {
            (key := (row["method"], row["label"])): {
                **{name: row[name] for name in SCORES},
                "usable": usable.get(key),
                "favoured": key in favoured,
            }
            for row in values["results"]
            if row["kind"] == protocol["prompts"][0]["kind"]
        }
        for row in (row for row in values["best"] if row["same_as"]):  # equal vectors were swept once
            scores[row["method"], row["label"]] = {**scores[row["same_as"], row["label"]], "favoured": False}
        settings, judging = _comparison_settings(values), _judging(run, values)
        return {"scores": scores, "settings": settings, "judging": judging, "requests": protocol["ask"]}


def _judging(run: Run, values: dict[str, Any]) -> str:
    """A fitted judge is as much its corpus as its name. Only the first kind of prompt is scored."""
    protocol, judge = values["protocol"], values["judges"][0]
    own = run.manifest
    writer = (own.model_fingerprint or own.model) if own.has_written_rows else None
    corpus = (own.corpus, own.descriptions, writer) if judge["fitted_on"] else None
    asking = [
        protocol[name] for name in (*COMPARISON_SETTINGS, "judge_labels", "budget", "facts") if name != "answer_only"
    ]
    return _digest(
        [judge["name"], corpus, list(protocol["ask"]), values["labels"], protocol["prompts"][0]["test"], asking]
    )


def _comparison_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Prompts and facts are shown by a digest, and texts for a class only where they are not the default."""
    protocol = values["protocol"]
    shares = (f"{100 * share:g}%" for share in protocol["shares"] or ())
    texts = {
        "ask": {label: text for label, text in protocol["ask"].items() if text != default_request(label)},
        "contrast": {label: text for label, text in protocol["contrast"].items() if text != label},
        "judge_labels": protocol["judge_labels"],
    }
    return {
        **{name: protocol[name] for name in COMPARISON_SETTINGS},
        **{name: " ".join(map("=".join, own.items())) or None for name, own in texts.items()},
        **{name: _digest(protocol[name]) for name in ("prompts", "facts")},
        "strengths": ",".join([*(f"{own:g}" for own in protocol["strengths"] or ()), *shares]) or None,
        "judge": " ".join(own["name"] for own in values["judges"]),
        "classes": values["labels"],
    }


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


@dataclass
class Found:
    path: Path
    grid: dict[str, str]  # by the grid's own keys
    settings: dict[str, Any] = field(default_factory=dict)  # those that the run has stored so far
    rows: list[dict[str, Any]] = field(default_factory=lambda: [{"status": "unfinished"}])
    judging: str | None = None  # a digest of all that makes scores comparable, if it has scores
    fault: str | None = None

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
            comparison = read_comparison(run)
            rows = list(_rows(run, comparison, folder))
            has_scores = any(row.get("good") is not None for row in rows)
            if fault and not has_scores:  # it may have failed between two stages, which leaves no trace in the run
                rows = [row | {"status": "unfinished"} for row in rows]
            return Found(
                path, grid, _settings(run, comparison), rows, comparison["judging"] if has_scores else None, fault
            )
    except InputError as error:
        log.warning("%s", error)
        return Found(path, grid, rows=[{"status": "unreadable"}], fault=f"unreadable: {error}")


def _settings(run: Run, comparison: dict[str, Any]) -> dict[str, Any]:
    own = run.manifest
    values = {name: getattr(own, name) for name in STORED_SETTINGS} | {"max_loss": own.loss_filter}
    begun = {name: value for name, value in values.items() if value or name not in ("max_loss", "max_steps", "pooling")}
    begun |= {"data": " ".join(own.sources), "classes": _labels(run), "corpus": own.corpus[:8]}
    begun |= {"describe": " ".join(map("=".join, own.descriptions.items()))} if own.descriptions else {}
    begun |= comparison.get("settings", {}) | _refining_settings(run, comparison.get("requests", {}))
    return {name: ",".join(map(str, x)) if isinstance(x, list) else x for name, x in begun.items()}


def _refining_settings(run: Run, compared: dict[str, str]) -> dict[str, str | None]:
    """Requests are shown only where they are not the comparison's."""
    made = refinings(run)
    values = {
        "teacher": {own.teacher for own in made.values()},
        "refine_from": {own.started_from for own in made.values()},
        "refine_prompts": {own.prompts_digest for own in made.values()},
        "refine_ask": {
            f"{key}={own.request}" for key, own in made.items() if own.request not in ("", compared.get(key))
        },
    }
    return {name: " ".join(sorted(own)).strip() or None for name, own in values.items() if made}


def _rows(run: Run, comparison: dict[str, Any], folder: Path) -> Iterator[dict[str, Any]]:
    tallies = {stage: tally(run, stage) for stage in run.stages}
    styles, scores = read_styles(run.path), comparison.get("scores", {})
    stages = {method.name: method.needs[0] for method in methods_of(run)}
    if not all(style.is_compared for name, label in scores if (style := styles.get(name, {}).get(label))):
        scores = {}  # a vector was made since the comparison
    is_comparing = (run.path / COMPARING).exists() or ((run.path / COMPARISON_CACHE).exists() and not comparison)
    is_refining = any(run.path.glob(f"{REFINING}/*.safetensors"))
    is_aggregated = all(own.complete for name in stages for own in styles.get(name, {}).values())
    is_aggregated &= all(
        own.name in styles or len(own.stored(run).rows["label"].unique()) < 2 for own in methods_of(run)
    )
    is_finished = (
        stages and is_aggregated and not (is_comparing or is_refining) and all(own.complete for own in tallies.values())
    )
    for method in dict.fromkeys([*stages, *styles, *(method for method, _ in scores)]):
        for label in _labels(run):
            row = {"status": "finished" if is_finished else "unfinished", "method": method, "label": label}
            if method in stages and (counts := tallies[stages[method]].classes.get(label)):
                row |= {
                    "total": counts.total,
                    "done": counts.done,
                    "kept": counts.kept if stages[method] is Stage.TRAINING else None,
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
