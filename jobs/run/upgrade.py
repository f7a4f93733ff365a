"""Brings what earlier releases stored up to date as it is opened. No other module knows of those releases.

Opening rewrites nothing, so a read-only run opens too. Runs that b8c3723 began have no id and no fingerprint of their
model, their tables have no checksum or index, and they keep that release's sample and recipe. Those of 1ecc69a too have
no date and no digest of their chat template, and keep their texts whole. tests/test_releases.py finishes runs of both.
"""

import datetime
import json
import logging
import math
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq
import safetensors

from jobs.corpus import Row, select
from jobs.corpus.chats import messages_of
from jobs.corpus.corpus import digest, in_turns, row_id
from steering.passes.sparsity import Sparsity
from trainer.recipes import FAST, RECIPES, Recipe

if TYPE_CHECKING:
    from jobs.run.manifest import Manifest
    from steering import LanguageModel, StyleVector

log = logging.getLogger(__name__)

OLD_RECIPES = [replace(FAST, version=1, step_decay=0.0, sparsity=Sparsity(cutoff=0.003), int8_backward=False)]


def manifest(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The content of `run.json`."""
    if "loss_filter" not in values:
        values = {**values, "loss_filter": _last_filter(folder) or values["max_loss"]}
    if "date" not in values:  # the rows were written on the run's first day
        dated = next(filter(Path.exists, (folder / "corpus.parquet", folder / "run.json")))
        values = {**values, "date": datetime.date.fromtimestamp(dated.stat().st_mtime)}
    return {"even_sample": False, "whole_pairs": False, "whole_texts": True, "has_history": False, **values}


def _last_filter(folder: Path) -> float | None:
    """`aggregate --max-loss` used to be stored only in the style vectors."""
    for path in folder.glob("styles/trained/*.safetensors"):
        with suppress(safetensors.SafetensorError, KeyError, OSError), safetensors.safe_open(path, "numpy") as file:
            if (metadata := file.metadata() or {})["label"] == path.stem or "~" in path.stem:  # not a user's copy
                return float(metadata["max_loss"])
    return None


def footer(file: pq.ParquetFile) -> dict[bytes, bytes]:
    """The footer of a file of sentence vectors or activations. A missing index is made from the file's columns."""
    stored = {b"run": b"", b"spans": b"{}", b"paths": b"[]", b"sums": b"[0, 0, 0]", **(file.metadata.metadata or {})}
    if b"index" in stored:
        return stored
    names = [name for name in ("id", "loss", "steps", "exact") if name in file.schema_arrow.names]
    index = json.dumps(file.read(names, use_threads=False).to_pydict()).encode()
    return {**stored, b"index": index, b"index_crc": b"%d" % zlib.crc32(index)}


def style(stored: "StyleVector") -> "StyleVector":
    """Without `stored_rows`, an aggregated vector's counts give the least that its run can have held."""
    tables = {"trained": 1, "activation": 1, "activation-matched": 2}.get(stored.method, 0)
    if stored.stored_rows or not stored.count_others:
        return stored
    return replace(stored, stored_rows=tables * (stored.count + stored.count_others))


def style_in_run(stored: "StyleVector", run: "Manifest") -> "StyleVector":
    """Only the run used to hold the model's fingerprint."""
    return replace(stored, model_fingerprint=stored.model_fingerprint or run.model_fingerprint)


def comparison(values: dict[str, Any]) -> dict[str, Any]:
    """The content of `compare.json`. Good answers and facts were not measured."""
    unmeasured = dict.fromkeys(("good", "good_low", "good_high", "facts_kept"))
    return {
        **values,
        "protocol": {"shares": None, "facts": None, "answer_only": False, "thinking": False, **values["protocol"]},
        "verdicts": [{"usable": True, **verdict} for verdict in values["verdicts"]],
        "best": [{"helps": True, **row} for row in values.get("best", ())],
        "results": [{**unmeasured, **row} for row in values["results"]],
    }


def comparison_cache(values: dict[str, Any]) -> dict[str, Any]:
    """The content of `compare-cache.json`. The answers still serve, and the probes are made again."""
    return values if "run" in values else {**values, "run": None, "probes": {}, "halves": {}, "pairs": {}}


def recipe(run: "Manifest") -> Recipe | None:
    """The version that began the run, so that it never mixes two update rules. None for a later release's."""
    known = {(own.name, own.version): own for own in (*OLD_RECIPES, *RECIPES.values())}
    return known.get((run.recipe, run.recipe_version))


def sample_order(run: "Manifest", labels: Sequence[str]) -> list[int]:
    """The order of the rows that pass `--max-chars`. The classes used to take turns only before that filter."""
    return in_turns(labels) if run.even_sample else list(range(len(labels)))


def is_whole_without_checksum(run: "Manifest", corpus: pa.Table) -> bool:
    """Checks `corpus.parquet` against the run's digest, which covers all but the counts of tokens."""
    if run.id:
        return False
    rows = list(map(Row, *(corpus[name].to_pylist() for name in ("id", "text", "label"))))
    in_order = rows == select(rows, seed=run.seed, limit=None, max_chars=None)
    return in_order and digest(rows) == run.corpus and all(row.id == row_id(row.text, row.label) for row in rows)


def may_be_moved_to(run: "Manifest", name: str) -> bool:
    """Without a fingerprint, only a folder can replace one that has gone. `has_changed` checks it once it is loaded."""
    has_gone = Path(run.model).is_absolute() and not Path(run.model).exists()
    return not run.model_fingerprint and has_gone and Path(name).is_dir()


def has_changed(run: "Manifest", lm: "LanguageModel") -> bool:
    """Without a fingerprint, a model in a folder must give the residuals that were measured when the run began."""
    import torch

    from steering.model.start import residual_rms

    if run.model_fingerprint or not Path(run.model).is_dir():
        return False
    if lm.width != run.width or max(run.layers) >= lm.depth:
        return True
    found, tolerance = torch.tensor(residual_rms(lm, run.layers)), max(1e-3, 4 * torch.finfo(lm.model.dtype).eps)
    return not torch.allclose(found, torch.tensor(run.residual_rms), rtol=tolerance)


def warn_of_other_prompts(run: "Manifest", corpus: pa.Table, lm: "LanguageModel") -> None:
    """Without a digest of the chat template, the prompts' stored lengths tell whether their layout has changed."""
    from steering.model.sentences import start_of

    if run.chat_template or "prompt" not in corpus.column_names:
        return
    rows = (row for row in corpus.slice(0, 256).to_pylist() if row["prompt"])
    starts = ((start_of(lm, messages_of(row["prompt"]), run.start_ids, math.inf), row) for row in rows)
    if any(len(start) != row["prompt_tokens"] for start, row in starts):
        log.warning("The run's earlier rows had their prompts laid out otherwise. For one layout, give another --out.")
