"""Probing a run: its stored vectors at the steered layers, and fresh activations at every layer."""

import hashlib
import logging
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import torch

from jobs.compare.cache import ComparisonCache
from jobs.compare.candidates import ACTIVATION, Candidate
from jobs.run.folder import Run
from jobs.run.tables import sentences_of, vectors_of
from jobs.wording import printable
from steering.evaluation.probes import TOO_FEW, Probe, every_layer
from steering.model.language_model import LanguageModel

log = logging.getLogger(__name__)

STORED_SENTENCES = 2000
EVERY_LAYER_SENTENCES = 600

Findings = dict[str, list[Any]]  # `probe`, `roc` and `notes` of compare.json


def probe_run(run: Run, methods: Sequence[Candidate], lm: LanguageModel, cache: ComparisonCache) -> Findings:
    found = [_stored(method) for method in methods if method.parts and method.name != ACTIVATION]
    found.append(_every_layer(run, lm, cache))
    return {name: [item for findings in found for item in findings[name]] for name in found[0]}


def _stored(method: Candidate) -> Findings:
    assert method.parts
    rows, vectors = method.rows.slice(0, STORED_SENTENCES), dict[str, torch.Tensor]()
    for table in method.parts.rows(rows["id"].to_pylist()):
        vectors.update(zip(table["id"].to_pylist(), vectors_of(table), strict=True))
    present = [row for row in rows.sort_by("id").to_pylist() if row["id"] in vectors]
    stacked = torch.stack([vectors[row["id"]] for row in present]) if present else torch.empty(0)
    probe = Probe([row["text"] for row in present], [row["label"] for row in present], stacked)
    layers = method.run.manifest.layers
    return _findings(method.name, probe, rows, layers, layers[len(layers) // 2])


def _every_layer(run: Run, lm: LanguageModel, cache: ComparisonCache) -> Findings:
    manifest, rows = run.manifest, run.activation_selection.slice(0, EVERY_LAYER_SENTENCES)
    pooling = manifest.pooling or "last"
    key = hashlib.sha256(repr((pooling, rows["id"].to_pylist())).encode()).hexdigest()[:24]
    if key not in cache.probes:
        log.info("Probing %d layers on %d sentences", lm.depth, len(rows))
        probe = every_layer(lm, sentences_of(rows, lm, manifest.start_ids), manifest.start_ids, pooling)
        middle = manifest.layers[len(manifest.layers) // 2]
        cache.probes[key] = _findings(ACTIVATION, probe, rows, range(lm.depth), middle)
        cache.save()
    return cache.probes[key]


def _findings(method: str, probe: Probe, rows: pa.Table, layers: Sequence[int], shown: int) -> Findings:
    """The AUC at each of `layers`, and the whole curve at the one `shown`."""
    if not probe.is_possible:
        note = f"Too few sentences to probe {method}: it has {len(rows)}, and {TOO_FEW}."
        return {"probe": [], "roc": [], "notes": [note]}
    left_out = printable(", ".join(sorted(set(rows["label"].to_pylist()) - set(probe.labels))))
    roc, own = probe.roc(layers.index(shown)), {"method": method, "sentences": probe.size}
    curve = {"auc": roc.auc.mean, "low": roc.auc.low, "high": roc.auc.high, "shuffled_auc": roc.shuffled_auc}
    return {
        "probe": [{**own, "layer": layer, "auc": probe.auc(index)} for index, layer in enumerate(layers)],
        "roc": [{**own, "layer": shown, **curve, "true_positive_rates": roc.true_positive_rates}],
        "notes": [f"The probe of {method} leaves out {left_out}, with too few sentences."] if left_out else [],
    }
