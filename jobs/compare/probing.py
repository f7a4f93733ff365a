"""Probing a run: its stored vectors at the steered layers, and fresh activations at every layer."""

import hashlib
import logging
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
import torch

from jobs.compare.cache import ComparisonCache, Probing
from jobs.compare.candidates import Candidate
from jobs.report.comparison import LayerProbe, RocCurve
from jobs.run.folder import Run
from jobs.run.methods import ACTIVATION
from jobs.run.tables import sentences_of, vectors_of
from jobs.wording import printable
from steering.evaluation.probes import TOO_FEW, Probe, every_layer
from steering.model.language_model import LanguageModel

log = logging.getLogger(__name__)

STORED_SENTENCES = 2000
EVERY_LAYER_SENTENCES = 600


def probe_run(
    run: Run, candidates: Sequence[Candidate], labels: Sequence[str], lm: LanguageModel, cache: ComparisonCache
) -> Probing:
    found = []
    for candidate in (candidate for candidate in candidates if candidate.method not in (None, ACTIVATION)):
        if (key := f"{candidate.key} {_digest(labels)}") not in cache.probes:
            cache.probes[key] = _stored(candidate, labels)
            cache.save()
        found.append(cache.probes[key])
    found.append(_every_layer(run, labels, lm, cache))
    return Probing(**{name: [item for own in found for item in getattr(own, name)] for name in vars(Probing())})


def _stored(candidate: Candidate, labels: Sequence[str]) -> Probing:
    rows, vectors = _first(candidate.stored.rows, labels, STORED_SENTENCES), dict[str, torch.Tensor]()
    for table in candidate.stored.parts.rows(rows["id"].to_pylist()):
        vectors.update(zip(table["id"].to_pylist(), vectors_of(table), strict=True))
    present = [row for row in rows.sort_by("id").to_pylist() if row["id"] in vectors]
    stacked = torch.stack([vectors[row["id"]] for row in present]) if present else torch.empty(0)
    probe = Probe([row["text"] for row in present], [row["label"] for row in present], stacked)
    layers = candidate.run.manifest.layers
    return _findings(candidate.name, probe, rows, layers, layers[len(layers) // 2])


def _every_layer(run: Run, labels: Sequence[str], lm: LanguageModel, cache: ComparisonCache) -> Probing:
    manifest, rows = run.manifest, _first(run.activation_selection, labels, EVERY_LAYER_SENTENCES)
    pooling = manifest.pooling or "last"
    key = _digest((pooling, rows["id"].to_pylist()))
    if key not in cache.probes:
        log.info("Probing %d layers on %d sentences", lm.depth, len(rows))
        probe = every_layer(lm, sentences_of(rows, lm, manifest.start_ids), manifest.start_ids, pooling)
        middle = manifest.layers[len(manifest.layers) // 2]
        cache.probes[key] = _findings(ACTIVATION.name, probe, rows, range(lm.depth), middle)
        cache.save()
    return cache.probes[key]


def _first(rows: pa.Table, labels: Sequence[str], count: int) -> pa.Table:
    return rows.filter(pc.is_in(rows["label"], pa.array(labels))).slice(0, count)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]


def _findings(method: str, probe: Probe, rows: pa.Table, layers: Sequence[int], shown: int) -> Probing:
    """The AUC at each of `layers`, and the whole curve at the one `shown`."""
    if not probe.is_possible:
        return Probing(notes=[f"Too few sentences to probe {method}: it has {len(rows)}, and {TOO_FEW}."])
    left_out = printable(", ".join(sorted(set(rows["label"].to_pylist()) - set(probe.labels))))
    roc = probe.roc(layers.index(shown))
    return Probing(
        [LayerProbe(method, probe.size, layer, probe.auc(index)) for index, layer in enumerate(layers)],
        [RocCurve(method, probe.size, shown, *roc.auc, roc.shuffled_auc, roc.true_positive_rates)],
        [f"The probe of {method} leaves out {left_out}, with too few sentences."] if left_out else [],
    )
