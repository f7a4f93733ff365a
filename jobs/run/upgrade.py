"""Brings what earlier releases stored up to date as it is opened. No other module knows of those releases.

Opening rewrites nothing, so a read-only run opens too. Runs that b8c3723 began have no id and no fingerprint of their
model, their tables have no checksum or index, and they keep that release's sample and recipe. Those of 1ecc69a too have
no date and no digest of their chat template, and keep their texts whole. Those of 8ef4c8f too have no ledger.
tests/test_releases.py finishes runs of each.
"""

import csv
import datetime
import json
import logging
import math
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq
import safetensors

from jobs.corpus import Row, select
from jobs.corpus.chats import messages_of
from jobs.corpus.corpus import digest, row_id
from jobs.run.files import short_digest
from jobs.run.style_files import StyleFile, style_files, style_path
from jobs.wording import as_cell
from steering.evaluation.class_names import default_request

if TYPE_CHECKING:
    from jobs.run.manifest import Manifest
    from steering import LanguageModel, StyleVector

log = logging.getLogger(__name__)


def manifest(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the content of `run.json` with the fields that earlier releases lack."""
    if "loss_filter" not in values:
        values = {**values, "loss_filter": _last_filter(folder) or values["max_loss"]}
    if "date" not in values:  # the rows were written on the run's first day
        dated = next(filter(Path.exists, (folder / "corpus.parquet", folder / "run.json")))
        values = {**values, "date": datetime.date.fromtimestamp(dated.stat().st_mtime)}
    absent = dict.fromkeys(("even_sample", "whole_pairs", "has_history", "has_ledger"), False)
    return {**absent, "whole_texts": True, **values}


def _last_filter(folder: Path) -> float | None:
    """Return the value of `aggregate --max-loss`, which earlier releases store only in the style vectors."""
    for path in folder.glob("styles/trained/*.safetensors"):
        with suppress(safetensors.SafetensorError, KeyError, OSError), safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata["label"] == path.stem or "~" in path.stem:  # not a user's copy
                return float(metadata["max_loss"])
    return None


def footer(file: pq.ParquetFile) -> dict[bytes, bytes]:
    """Return the footer of a vector table's file. A missing index is made from the file's columns."""
    stored = {b"run": b"", b"spans": b"{}", b"paths": b"[]", b"sums": b"[0, 0, 0]", **(file.metadata.metadata or {})}
    if b"index" in stored:
        return stored
    names = [name for name in ("id", "loss", "steps", "exact") if name in file.schema_arrow.names]
    index = json.dumps(file.read(names, use_threads=False).to_pydict()).encode()
    return {**stored, b"index": index, b"index_crc": b"%d" % zlib.crc32(index)}


def style(stored: "StyleVector") -> "StyleVector":
    """Fill in a missing `stored_rows` with the fewest rows that the run can have held, given the vector's counts."""
    tables = {"trained": 1, "activation": 1, "activation-matched": 2}.get(stored.method, 0)
    if stored.stored_rows or not stored.count_others:
        return stored
    return replace(stored, stored_rows=tables * (stored.count + stored.count_others))


def style_in_run(stored: "StyleVector", run: "Manifest") -> "StyleVector":
    """Fill in the model's fingerprint, which earlier releases store only in the run."""
    return replace(stored, model_fingerprint=stored.model_fingerprint or run.model_fingerprint)


def ledger(folder: Path, stage: str) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Return what was asked of a stage and what it finished, as far as the run's other files show that.

    Each record is a dict of its fields, so `{}` is a record with all the defaults.
    """
    vectors = style_files(folder)
    if stage == "aggregating":
        aggregated = [file for file in vectors if "count_others" in file.metadata]
        is_finished = bool(aggregated) and all(file.metadata.get("complete") == "true" for file in aggregated)
        return [], [{}] if is_finished else []
    if stage == "refining":
        refined = [file for file in vectors if file.method == "refined" and "start_digest" in file.metadata]
        # A checkpoint's file has the name of its class's vectors, which need not be the label itself.
        labels = {style_path(folder, file.method, file.label).name: file.label for file in vectors}
        half_done = [{"unit": labels.get(path.name, path.stem)} for path in folder.glob("refining/*.safetensors")]
        records = [_refining_records(folder, file) for file in refined]
        return half_done + [asked for asked, _ in records], [finished for _, finished in records]

    is_compared = (folder / "compare.json").exists()
    is_comparing = (folder / ".comparing").exists()
    if stage == "comparing":
        is_asked = is_compared or is_comparing or (folder / "compare-cache.json").exists()
        asked: list[dict[str, Any]] = [{}] if is_asked else []
        finished: list[dict[str, Any]] = [{}] if is_compared and not is_comparing else []
        return asked, finished
    if stage == "report" and is_compared:
        return [], [{"inputs": {"comparing": short_digest([{}])}}]
    return [], []


def _refining_records(folder: Path, file: StyleFile) -> tuple[dict[str, Any], dict[str, Any]]:
    facts = file.metadata
    flags = {"teacher": facts.get("teacher", "both"), "from_": facts.get("started_from", "trained")}
    flags = {name: value for name, value in flags.items() if value not in ("both", "trained")}
    settings: dict[str, Any] = dict(flags)
    asked: dict[str, Any] = {"unit": file.label, "flags": flags, "settings": settings}
    described = json.loads((folder / "run.json").read_bytes()).get("descriptions") or {}
    request = facts.get("request", "")
    if request not in ("", default_request(file.label), described.get(file.label)):
        asked["flags"] = flags | {"ask": [f"{file.label}= {request}"]}
        settings["ask"] = [f"{file.label.casefold()}={request}"]
    inputs = {facts.get("started_from", "trained"): facts["start_digest"], "refined": file.digest}
    return asked, {"unit": file.label, "settings": settings, "inputs": inputs}


def comparison(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Upgrade the content of `compare.json` and `answers.json`. What was not measured is NaN, or empty."""
    if "exercises" in values["protocol"]:
        return {"answers": [], "fact_answers": [], **values}
    no_facts: dict[str, Any] = {"sweep": [], "test": []}
    protocol = {"shares": None, "facts": no_facts, "answer_only": False, "toward": values["labels"]}
    protocol |= {"own_test_prompts": 0, "exercises": no_facts, **values["protocol"]}
    budget = protocol["budget"]
    protocol["budget"] = {"skills_kept": budget.get("facts_kept", 0), "more_broken": budget.get("more_broken", 1)}
    unmeasured = dict.fromkeys(("good", "good_low", "good_high"), math.nan)
    unmeasured |= {"good_by_judge": {}, "failures": {}, "skills": {}, "facts_known": 0, "facts_kept": None}  # type: ignore[dict-item]
    verdicts = [{"usable": True, "judges_agree": True, **verdict} for verdict in values["verdicts"]]
    return {
        "differences": [],
        "not_english": [],
        **values,
        "protocol": protocol,
        "standards": {kind: {"measures_relevance": True, **row} for kind, row in values.get("standards", {}).items()},
        "verdicts": [
            {**row, "advice": row["favoured"] if row["usable"] else "unsteered", "cautions": [], "ranking": ""}
            for row in verdicts
        ],
        "best": [{"helps": True, "rejected": [], **row} for row in values["best"]],
        "results": [unmeasured | row for row in values["results"]],
        "sweep": [unmeasured | row for row in values["sweep"]],
        "answers": _exported_answers(values, folder),
        "fact_answers": [],
    }


def _exported_answers(values: dict[str, Any], folder: Path) -> list[dict[str, Any]]:
    """Return the test answers that decide, which earlier releases store only in `answers.csv`.

    If the file has lost any of them, none is returned.
    """
    prompts = values["protocol"]["prompts"][0]
    judge = values["judges"][0]["name"]
    answers = []
    try:
        with (folder / "answers.csv").open(encoding="utf-8-sig", newline="") as file:
            tested = [row for row in csv.DictReader(file) if (row["stage"], row["kind"]) == ("test", prompts["kind"])]
        rows = {(row["method"], row["label"], row["prompt"]): row for row in tested}
        for result in values["results"]:
            if result["kind"] != prompts["kind"]:
                continue
            for prompt in prompts["test"]:
                row = rows[as_cell(result["method"]), as_cell(result["label"]), as_cell(prompt)]
                answers.append(_exported_answer(row, result, prompt, judge))
    except (OSError, ValueError, KeyError, csv.Error):
        return []
    return answers


def _exported_answer(row: dict[str, str], result: dict[str, Any], prompt: str, judge: str) -> dict[str, Any]:
    return {
        "setting": (result["method"], result["label"], result["strength"]),
        "stage": "test",
        "kind": result["kind"],
        "prompt": prompt,
        "reply": ("", row["answer"], [], 0.0),
        "style": {judge: float(row["style"])},
        "in_style": {judge: row["failure"] != "not in style"},
        "flaw": None if row["failure"] in ("", "not in style") else row["failure"],
        "perplexity": float(row["perplexity"]) if row["perplexity"] else None,
        "distinct_pairs": float(row["distinct_pairs"]),
        "relevance": float(row["relevance"]),
    }


def comparison_cache(values: dict[str, Any]) -> dict[str, Any]:
    """Upgrade the content of `compare-cache.json`. Its answers are kept, and its probes are made again."""
    return values if "run" in values else {**values, "run": None, "probes": {}, "halves": {}, "pairs": {}}


def is_whole_without_checksum(run: "Manifest", corpus: pa.Table) -> bool:
    """Check `corpus.parquet` against the run's digest, which covers all but the counts of tokens."""
    if run.id:
        return False
    rows = list(map(Row, *(corpus[name].to_pylist() for name in ("id", "text", "label"))))
    in_order = rows == select(rows, seed=run.seed, limit=None, max_chars=None)
    return in_order and digest(rows) == run.corpus and all(row.id == row_id(row.text, row.label) for row in rows)


def may_be_moved_to(run: "Manifest", name: str) -> bool:
    """Return whether a run with no model fingerprint may take this model.

    Only a folder can replace a folder that has gone. `has_changed` checks the model once it is loaded.
    """
    has_gone = Path(run.model).is_absolute() and not Path(run.model).exists()
    return not run.model_fingerprint and has_gone and Path(name).is_dir()


def has_changed(run: "Manifest", lm: "LanguageModel") -> bool:
    """Return whether a local model with no fingerprint gives other residuals than when the run began."""
    import torch

    from steering.model.start import residual_rms

    if run.model_fingerprint or not Path(run.model).is_dir():
        return False
    if lm.width != run.width or max(run.layers) >= lm.depth:
        return True
    measured = torch.tensor(residual_rms(lm, run.layers))
    tolerance = max(1e-3, 4 * torch.finfo(lm.model.dtype).eps)
    return not torch.allclose(measured, torch.tensor(run.residual_rms), rtol=tolerance)


def warn_of_other_prompts(run: "Manifest", corpus: pa.Table, lm: "LanguageModel") -> None:
    """Warn if the prompts' layout has changed. With no digest of the chat template, their stored lengths show it."""
    from steering.model.sentences import start_context

    if run.chat_template or "prompt" not in corpus.column_names:
        return
    rows = [row for row in corpus.slice(0, 256).to_pylist() if row["prompt"]]
    for row in rows:
        start = start_context(lm, messages_of(row["prompt"]), run.start_ids, math.inf)
        if len(start) != row["prompt_tokens"]:
            log.warning(
                "The run's earlier rows had their prompts laid out otherwise. For one layout, give another --out."
            )
            return
