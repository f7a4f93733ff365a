"""What a comparison reports of the vectors themselves: their probes, their geometry and their cost."""

import hashlib
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, combinations, groupby, islice, zip_longest

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from jobs.compare.cache import ComparisonCache, Cosines, Probing
from jobs.compare.candidates import Candidate
from jobs.compare.comparison import (
    ClassCosine,
    Cost,
    Geometry,
    Influence,
    LayerProbe,
    LossHistogram,
    MethodCosine,
    RocCurve,
    SampleAnswers,
    VectorSize,
)
from jobs.run.corpus_file import sentences_of
from jobs.run.folder import Run, among
from jobs.run.influence import influences
from jobs.run.long_texts import text_id
from jobs.run.methods import ACTIVATION, Method, methods_of
from jobs.run.status import tally
from jobs.run.vector_table import half_of
from jobs.settings import SentenceStage
from jobs.wording import printable
from steering.activations import Activation, record_batches
from steering.evaluation.baselines import UNSTEERED
from steering.evaluation.evaluate import BASELINES
from steering.evaluation.geometry import cosine, sentences_to_settle
from steering.evaluation.probes import TOO_FEW, Probe
from steering.evaluation.prompt_sets import shuffled
from steering.evaluation.scores import Answer, FactAnswer
from steering.model.language_model import LanguageModel

log = logging.getLogger(__name__)

STORED_SENTENCES = 2000
EVERY_LAYER_SENTENCES = 600

SMALL_RUN_ROWS = 2000

BINS_UNDER_THE_LIMIT = 20
SAMPLES = 5


def probe_run(
    run: Run, candidates: Sequence[Candidate], labels: Sequence[str], lm: LanguageModel, cache: ComparisonCache
) -> Probing:
    found = []
    for candidate in (candidate for candidate in candidates if _has_own_rows(candidate)):
        if (key := f"{candidate.key} {_digest(labels)}") not in cache.probes:
            cache.probes[key] = _stored(candidate, labels)
            cache.save()
        found.append(cache.probes[key])
    found.append(_every_layer(run, labels, lm, cache))
    return Probing(**{name: [item for own in found for item in getattr(own, name)] for name in vars(Probing())})


def _has_own_rows(candidate: Candidate) -> bool:
    """The rows of `activation`, which other methods share, are probed at every layer."""
    return candidate.method is not None and candidate.method.rows is not ACTIVATION.rows


def _stored(candidate: Candidate, labels: Sequence[str]) -> Probing:
    rows = _first(candidate.stored.rows, labels, STORED_SENTENCES)
    vectors = candidate.stored.table.vectors(rows["id"].to_pylist())
    present = [row for row in rows.sort_by("id").to_pylist() if row["id"] in vectors]
    stacked = torch.tensor(np.array([vectors[row["id"]] for row in present]))
    probe = Probe([_twin(row["id"], row["text"]) for row in present], [row["label"] for row in present], stacked)
    assert candidate.run
    layers = candidate.run.manifest.layers
    return _findings(candidate.name, probe, rows, layers, layers[len(layers) // 2])


def _every_layer(run: Run, labels: Sequence[str], lm: LanguageModel, cache: ComparisonCache) -> Probing:
    manifest, rows = run.manifest, _first(run.activation_selection, labels, EVERY_LAYER_SENTENCES)
    pooling = manifest.pooling or "last"
    key = _digest((pooling, rows["id"].to_pylist()))
    if key not in cache.probes:
        log.info("Probing %d layers on %d sentences", lm.depth, len(rows))
        probe = Probe.of(layer_activations(lm, rows, manifest.start_ids, pooling))
        middle = manifest.layers[len(manifest.layers) // 2]
        cache.probes[key] = _findings(ACTIVATION.name, probe, rows, range(lm.depth), middle)
        cache.save()
    return cache.probes[key]


def layer_activations(lm: LanguageModel, rows: pa.Table, start_ids: Sequence[int], pooling: str) -> list[Activation]:
    """Return the activations at all of a model's layers. They are held in memory, so give it a bounded sample."""
    sentences = (row._replace(text=_twin(row.id, row.text)) for row in sentences_of(rows, lm, start_ids))
    found = chain.from_iterable(record_batches(lm, sentences, range(lm.depth), start_ids, pooling))
    return sorted(found, key=lambda item: item.id)  # a probe's folds must not depend on how batches fell


def _twin(key: str, text: str) -> str:
    """A probe keeps equal texts in one fold, and the sentences of one long text belong in one too."""
    return text if text_id(key) == key else text_id(key)


def _first(rows: pa.Table, labels: Sequence[str], count: int) -> pa.Table:
    return across_texts(rows.filter(pc.is_in(rows["label"], pa.array(labels))), count)


def across_texts(rows: pa.Table, count: int) -> pa.Table:
    """So many sentences, which the first texts give in turn. A few long ones would otherwise make up the sample."""
    texts = [shuffled(ids) for _, ids in islice(groupby(rows["id"].to_numpy(), text_id), count)]
    return among(rows, set(islice(filter(None, chain(*zip_longest(*texts))), count)))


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


def geometry(candidates: Sequence[Candidate], cache: ComparisonCache) -> Geometry:
    vectors = []
    for candidate in candidates:
        if candidate.method and candidate.key not in cache.halves:
            cache.halves[candidate.key] = _split_half_cosines(candidate, candidate.method)
        agreements = cache.halves[candidate.key] if candidate.method else {}
        for label, style in candidate.styles.items():
            halves = agreements.get(label)
            enough = sentences_to_settle(halves, style.count) if halves else None
            vectors.append(VectorSize(candidate.name, label, style.count, style.residual_share, halves, enough))
    between_methods = [
        MethodCosine(label, first.name, second.name, cosine(style, second.styles[label]))
        for first, second in combinations(candidates, 2)
        for label, style in first.styles.items()
        if label in second.styles
    ]
    between_classes = [
        ClassCosine(candidate.name, first.label, second.label, cosine(first, second))
        for candidate in candidates
        for first, second in combinations(candidate.styles.values(), 2)
    ]
    return Geometry(vectors, between_methods, between_classes)


def _split_half_cosines(candidate: Candidate, method: Method) -> Cosines:
    """By label, the cosine between the style vectors of two halves.

    A large run is split as its files' sums are. In a small one each class's texts alternate, for even halves.
    """
    stored, labels = candidate.stored, candidate.stored.rows["label"].to_numpy()
    is_odd = np.array([half_of(key) for key in stored.rows["id"].to_numpy()], bool)
    for label in set(labels) if len(labels) <= SMALL_RUN_ROWS else ():
        texts = pa.array(map(text_id, stored.rows["id"].to_numpy()[labels == label]))
        is_odd[labels == label] = texts.dictionary_encode().indices.to_numpy() % 2
    halves = (
        replace(stored, rows=stored.rows.filter(pa.array(side.tolist(), pa.bool_()))) for side in (is_odd, ~is_odd)
    )
    assert candidate.run
    first, second = (method.reduce(half, candidate.name, candidate.run) for half in halves)
    return {label: cosine(first[label], second[label]) for label in first.keys() & second.keys()}


def costs(candidates: Sequence[Candidate], answers: Sequence[Answer | FactAnswer]) -> list[Cost]:
    making = [*(own.cost or _making(own) for own in candidates), *map(Cost, (*BASELINES, UNSTEERED))]
    costs = [_with_answers(cost, answers) for cost in making]
    return [cost for cost in costs if cost.answers or cost.method not in BASELINES]


def _making(candidate: Candidate) -> Cost:
    """Training reads a sentence once for each step, kept or not. Recording's time is divided by tokens."""
    run, stored = candidate.run, candidate.stored
    assert run
    if stored.table is run.sentences:
        counts, outcomes = tally(run, SentenceStage.TRAINING), run.sentences.outcomes
        steps = [outcomes[key].steps if key in outcomes else 0 for key in run.selection["id"].to_numpy()]
        return Cost(candidate.name, counts.done, int(np.dot(steps, run.selection["tokens"].to_numpy())), counts.seconds)
    counts, tokens = tally(run, SentenceStage.RECORDING), int(stored.rows["tokens"].to_numpy().sum())
    return Cost(candidate.name, len(stored.rows), tokens, counts.seconds * tokens / max(counts.done_tokens, 1))


def _with_answers(cost: Cost, answers: Sequence[Answer | FactAnswer]) -> Cost:
    """A reply that several classes use counts once."""
    replies = {own.reply.key: own.reply for own in answers if own.setting.method == cost.method}.values()
    tokens, seconds = sum(len(reply.token_ids) for reply in replies), sum(reply.seconds for reply in replies)
    return replace(cost, answers=len(replies), answer_tokens=tokens, answer_seconds=seconds)


def written_samples(run: Run) -> list[SampleAnswers]:
    """The first rows of each class that the model wrote, in sample order, for a reader to check."""
    rows = run.written
    firsts = (_first(rows, [label], SAMPLES) for label in sorted(rows["label"].unique().to_pylist()))
    return [SampleAnswers(row["label"], row["text"]) for own in firsts for row in own.to_pylist()]


def strongest_influences(run: Run, labels: Sequence[str], cache: ComparisonCache) -> list[Influence]:
    """For each class, the sentences that push most toward it, and those that push least or against it."""
    method = methods_of(run)[0]
    (stored := method.stored(run)).table.refresh()
    if (key := _digest((method.name, stored.digest(), labels))) not in cache.influences:
        shares, found = influences(run), []
        rows = among(stored.rows, shares).select(["id", "label", "text"]).to_pylist()
        for label in labels:
            own = [Influence(method.name, label, r["text"], shares[r["id"]]) for r in rows if r["label"] == label]
            own.sort(key=lambda row: -row.influence)
            found += own[:SAMPLES] + own[SAMPLES:][-SAMPLES:]
        cache.influences[key] = found
    return cache.influences[key]


def losses(run: Run) -> LossHistogram | None:
    """A histogram with the filter on an edge. The last bin takes all that lies beyond."""
    outcomes = run.sentences.refresh()
    values = np.array([outcomes[key].loss for key in run.selection["id"].to_numpy() if key in outcomes])
    if not (limit := run.manifest.loss_filter) or not len(values):
        return None
    width = limit / BINS_UNDER_THE_LIMIT
    bins = math.ceil(np.clip(values.max() / width, 1.2 * BINS_UNDER_THE_LIMIT, 3 * BINS_UNDER_THE_LIMIT))
    counts = np.bincount(np.minimum(values / width, bins - 1).astype(int), minlength=bins)
    return LossHistogram(limit, len(values), int((values < limit).sum()), width, counts.tolist())
