"""What a comparison reports of the vectors themselves: their probes, their geometry and their cost."""

import hashlib
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, combinations, groupby, islice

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
from jobs.run.folder import Run, rows_with_ids
from jobs.run.influence import influences
from jobs.run.long_texts import text_id
from jobs.run.methods import ACTIVATION, Method, methods_of
from jobs.run.status import tally
from jobs.run.vector_table import half_of
from jobs.settings import SentenceStage
from jobs.wording import printable
from steering.activations import Activation, record_batches
from steering.evaluation.baselines import UNSTEERED
from steering.evaluation.evaluate import DEFAULT_BASELINES
from steering.evaluation.geometry import cosine, sentences_to_settle
from steering.evaluation.probes import TOO_FEW, Probe
from steering.evaluation.prompt_sets import distinct_shuffled
from steering.evaluation.scores import Answer, FactAnswer
from steering.interleaving import interleaved
from steering.model.language_model import LanguageModel
from steering.style import StyleVector

log = logging.getLogger(__name__)

STORED_SENTENCES = 2000  # the most that a probe of stored vectors takes
EVERY_LAYER_SENTENCES = 600  # the most that are recorded to probe every layer

SMALL_RUN_ROWS = 2000

BINS_UNDER_THE_LIMIT = 20
SAMPLES = 5


def probe_run(
    run: Run, candidates: Sequence[Candidate], labels: Sequence[str], lm: LanguageModel, cache: ComparisonCache
) -> Probing:
    """Probe the stored vectors of each method, and the activations at every layer of the model."""
    probings = []
    for candidate in candidates:
        # Methods that share the rows of `activation` are covered by the probe of every layer.
        if candidate.method is None or candidate.method.rows is ACTIVATION.rows:
            continue
        key = f"{candidate.key} {_digest(labels)}"
        if key not in cache.probes:
            cache.probes[key] = _probe_stored_vectors(candidate, labels)
            cache.save()
        probings.append(cache.probes[key])
    probings.append(_probe_every_layer(run, labels, lm, cache))

    combined = Probing()
    for probing in probings:
        combined.probe.extend(probing.probe)
        combined.roc.extend(probing.roc)
        combined.notes.extend(probing.notes)
    return combined


def _probe_stored_vectors(candidate: Candidate, labels: Sequence[str]) -> Probing:
    rows = _sample(candidate.stored.rows, labels, STORED_SENTENCES)
    vectors = candidate.stored.table.vectors(rows["id"].to_pylist())
    present = [row for row in rows.sort_by("id").to_pylist() if row["id"] in vectors]
    stacked = torch.tensor(np.array([vectors[row["id"]] for row in present]))
    groups = [_fold_group(row["id"], row["text"]) for row in present]
    probe = Probe(groups, [row["label"] for row in present], stacked)
    assert candidate.run
    layers = candidate.run.manifest.layers
    middle_layer = layers[len(layers) // 2]
    return _probe_results(candidate.name, probe, rows, layers, middle_layer)


def _probe_every_layer(run: Run, labels: Sequence[str], lm: LanguageModel, cache: ComparisonCache) -> Probing:
    manifest = run.manifest
    rows = _sample(run.activation_selection, labels, EVERY_LAYER_SENTENCES)
    pooling = manifest.pooling or "last"
    key = _digest((pooling, rows["id"].to_pylist()))
    if key not in cache.probes:
        log.info("Probing %d layers on %d sentences", lm.depth, len(rows))
        probe = Probe.of(layer_activations(lm, rows, manifest.start_ids, pooling))
        middle_layer = manifest.layers[len(manifest.layers) // 2]
        cache.probes[key] = _probe_results(ACTIVATION.name, probe, rows, range(lm.depth), middle_layer)
        cache.save()
    return cache.probes[key]


def layer_activations(lm: LanguageModel, rows: pa.Table, start_ids: Sequence[int], pooling: str) -> list[Activation]:
    """Return the activations at all of a model's layers. They are held in memory, so give it a bounded sample."""
    sentences = (row._replace(text=_fold_group(row.id, row.text)) for row in sentences_of(rows, lm, start_ids))
    activations = chain.from_iterable(record_batches(lm, sentences, range(lm.depth), start_ids, pooling))
    return sorted(activations, key=lambda item: item.id)  # a probe's folds must not depend on the batching


def _fold_group(sentence_id: str, text: str) -> str:
    """Return the string by which a probe groups sentences into one fold.

    Equal texts belong in one fold, and so do the sentences of one long text.
    """
    is_whole_text = text_id(sentence_id) == sentence_id
    return text if is_whole_text else text_id(sentence_id)


def _sample(rows: pa.Table, labels: Sequence[str], count: int) -> pa.Table:
    rows_of_classes = rows.filter(pc.is_in(rows["label"], pa.array(labels)))
    return sample_across_texts(rows_of_classes, count)


def sample_across_texts(rows: pa.Table, count: int) -> pa.Table:
    """Return up to `count` sentences, taken from the first texts in turn, so that a few long texts do not dominate."""
    texts = groupby(rows["id"].to_numpy(), text_id)
    ids_by_text = [distinct_shuffled(ids) for _, ids in islice(texts, count)]
    return rows_with_ids(rows, set(interleaved(ids_by_text)[:count]))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]


def _probe_results(method: str, probe: Probe, rows: pa.Table, layers: Sequence[int], roc_layer: int) -> Probing:
    """Return the AUC at each of `layers`, and the ROC curve at `roc_layer`."""
    if not probe.is_possible:
        return Probing(notes=[f"Too few sentences to probe {method}: it has {len(rows)}, and {TOO_FEW}."])
    unprobed_labels = set(rows["label"].to_pylist()) - set(probe.labels)
    left_out = printable(", ".join(sorted(unprobed_labels)))
    notes = [f"The probe of {method} leaves out {left_out}, with too few sentences."] if left_out else []

    roc = probe.roc(layers.index(roc_layer))
    aucs = [LayerProbe(method, probe.size, layer, probe.auc(index)) for index, layer in enumerate(layers)]
    curve = RocCurve(method, probe.size, roc_layer, *roc.auc, roc.shuffled_auc, roc.true_positive_rates)
    return Probing(aucs, [curve], notes)


def geometry(candidates: Sequence[Candidate], cache: ComparisonCache) -> Geometry:
    sizes = []
    for candidate in candidates:
        sizes += _vector_sizes(candidate, cache)

    between_methods = []
    for first, second in combinations(candidates, 2):
        for label, style in first.styles.items():
            if label in second.styles:
                similarity = cosine(style, second.styles[label])
                between_methods.append(MethodCosine(label, first.name, second.name, similarity))

    between_classes = []
    for candidate in candidates:
        for style, other in combinations(candidate.styles.values(), 2):
            between_classes.append(ClassCosine(candidate.name, style.label, other.label, cosine(style, other)))
    return Geometry(sizes, between_methods, between_classes)


def _vector_sizes(candidate: Candidate, cache: ComparisonCache) -> list[VectorSize]:
    halves_cosines: Cosines = {}
    if candidate.method:
        if candidate.key not in cache.halves:
            cache.halves[candidate.key] = _split_half_cosines(candidate, candidate.method)
        halves_cosines = cache.halves[candidate.key]

    sizes = []
    for label, style in candidate.styles.items():
        halves_cosine = halves_cosines.get(label)
        to_settle = sentences_to_settle(halves_cosine, style.count) if halves_cosine else None
        sizes.append(VectorSize(candidate.name, label, style.count, style.residual_share, halves_cosine, to_settle))
    return sizes


def _split_half_cosines(candidate: Candidate, method: Method) -> Cosines:
    """Return, by label, the cosine between the style vectors that two halves of the sentences give.

    A large run is split in the same way as the sums in its files. In a small run each class's texts alternate between
    the halves, so that the halves are of even size.
    """
    stored = candidate.stored
    labels = stored.rows["label"].to_numpy()
    ids = stored.rows["id"].to_numpy()
    is_odd = np.array([half_of(sentence_id) for sentence_id in ids], bool)
    if len(labels) <= SMALL_RUN_ROWS:
        for label in set(labels):
            in_class = labels == label
            text_ids = pa.array(map(text_id, ids[in_class]))
            text_numbers = text_ids.dictionary_encode().indices.to_numpy()
            is_odd[in_class] = text_numbers % 2

    def styles_of(in_half: np.ndarray) -> dict[str, StyleVector]:
        assert candidate.run
        rows = stored.rows.filter(pa.array(in_half.tolist(), pa.bool_()))
        return method.reduce(replace(stored, rows=rows), candidate.name, candidate.run)

    odd = styles_of(is_odd)
    even = styles_of(~is_odd)
    return {label: cosine(odd[label], even[label]) for label in odd.keys() & even.keys()}


def costs(candidates: Sequence[Candidate], answers: Sequence[Answer | FactAnswer]) -> list[Cost]:
    """Return each method's cost of making its vectors and of answering. A baseline with no answers is left out."""
    vector_costs = [candidate.cost or _cost_of_vectors(candidate) for candidate in candidates]
    vector_costs += [Cost(name) for name in (*DEFAULT_BASELINES, UNSTEERED)]
    totals = [_with_cost_of_answers(cost, answers) for cost in vector_costs]
    return [cost for cost in totals if cost.answers or cost.method not in DEFAULT_BASELINES]


def _cost_of_vectors(candidate: Candidate) -> Cost:
    run = candidate.run
    stored = candidate.stored
    assert run
    if stored.table is run.sentences:
        # Training reads a sentence once for each step, whether or not the sentence is kept.
        counts = tally(run, SentenceStage.TRAINING)
        outcomes = run.sentences.outcomes
        steps = [outcomes[key].steps if key in outcomes else 0 for key in run.selection["id"].to_numpy()]
        tokens = int(np.dot(steps, run.selection["tokens"].to_numpy()))
        return Cost(candidate.name, counts.done, tokens, counts.seconds)

    # A method is charged with a share of the time of recording, in proportion to its tokens.
    counts = tally(run, SentenceStage.RECORDING)
    tokens = int(stored.rows["tokens"].to_numpy().sum())
    seconds = counts.seconds * tokens / max(counts.done_tokens, 1)
    return Cost(candidate.name, len(stored.rows), tokens, seconds)


def _with_cost_of_answers(cost: Cost, answers: Sequence[Answer | FactAnswer]) -> Cost:
    """Add the cost of the method's answers. A reply that several classes use counts once."""
    replies = {answer.reply.key: answer.reply for answer in answers if answer.setting.method == cost.method}
    tokens = sum(len(reply.token_ids) for reply in replies.values())
    seconds = sum(reply.seconds for reply in replies.values())
    return replace(cost, answers=len(replies), answer_tokens=tokens, answer_seconds=seconds)


def written_samples(run: Run) -> list[SampleAnswers]:
    """Return the first model-written rows of each class, in sample order, for a reader to check."""
    written = run.written
    samples = []
    for label in sorted(written["label"].unique().to_pylist()):
        for row in _sample(written, [label], SAMPLES).to_pylist():
            samples.append(SampleAnswers(row["label"], row["text"]))
    return samples


def strongest_influences(run: Run, labels: Sequence[str], cache: ComparisonCache) -> list[Influence]:
    """Return the sentences that push most toward each class, and those that push least or against it."""
    method = methods_of(run)[0]
    stored = method.stored(run)
    stored.table.refresh()
    key = _digest((method.name, stored.digest(), labels))
    if key in cache.influences:
        return cache.influences[key]

    influence_by_id = influences(run)
    rows = rows_with_ids(stored.rows, influence_by_id).select(["id", "label", "text"]).to_pylist()
    extremes = []
    for label in labels:
        class_rows = [row for row in rows if row["label"] == label]
        ranked = [Influence(method.name, label, row["text"], influence_by_id[row["id"]]) for row in class_rows]
        ranked.sort(key=lambda sentence: -sentence.influence)
        highest = ranked[:SAMPLES]
        lowest = ranked[SAMPLES:][-SAMPLES:]  # a small class must not list a sentence twice
        extremes += highest + lowest
    cache.influences[key] = extremes
    return extremes


def loss_histogram(run: Run) -> LossHistogram | None:
    """Return a histogram of the sentences' losses. The loss filter lies on a bin's edge, and the last bin is open."""
    outcomes = run.sentences.refresh()
    losses = np.array([outcomes[key].loss for key in run.selection["id"].to_numpy() if key in outcomes])
    limit = run.manifest.loss_filter
    if not limit or not len(losses):
        return None
    bin_width = limit / BINS_UNDER_THE_LIMIT
    bins = math.ceil(np.clip(losses.max() / bin_width, 1.2 * BINS_UNDER_THE_LIMIT, 3 * BINS_UNDER_THE_LIMIT))
    bin_indices = np.minimum(losses / bin_width, bins - 1).astype(int)
    counts = np.bincount(bin_indices, minlength=bins)
    kept = int((losses < limit).sum())
    return LossHistogram(limit, len(losses), kept, bin_width, counts.tolist())
