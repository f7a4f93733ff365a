"""A run's folder: which sentences and classes belong to the run, and what has become of them."""

import math
import time
import unicodedata
from collections.abc import Callable, Container, Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jobs.corpus.corpus import ID_CHARS, in_whole_pairs, round_robin
from jobs.run import corpus_file
from jobs.run.files import Identity, unless_gone
from jobs.run.long_texts import LONG_TEXT, in_sentences, text_id
from jobs.run.manifest import Manifest
from jobs.run.vector_table import Group, VectorTable, half_of
from jobs.settings import SentenceStage
from jobs.wording import listed, printable
from steering.errors import InputError
from steering.files import DRAFT_PATTERN
from trainer.recipes import recipe_of

ABANDONED_SECONDS = 3600
REFINING_ROWS = 500  # of a class
COMPARISON_CACHE = "compare-cache.json"
COMPARISON_PARTS = "comparing"
WORKER_FILE = ".worker-"  # followed by the worker's name
NEUTRAL_LABELS = ("neutral", "plain", "unstyled")  # the first that the user has not taken


class Run:
    """A run, read without torch. Its tables have rows of `corpus.parquet` or their sentences, in sample order."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self.manifest = manifest
        self.identity = Identity(path, manifest.id)
        self._read_corpus = cache(partial(corpus_file.read, path, manifest))
        max_loss = manifest.loss_filter or 0
        self.sentences = VectorTable(path / "sentences", self.identity, partial(sentence_groups, max_loss))
        grouping = ActivationGroups(max_loss, self.sentences, self._read_corpus)
        self.activations = VectorTable(path / "activations", self.identity, grouping)

    @classmethod
    def open(cls, path: Path) -> Self:
        return cls(path, Manifest.read(path))

    def as_stored(self) -> "Run":
        """Return the run with its stored settings. Another job may have extended it, or changed its filter."""
        self.identity.require_current()
        manifest = Manifest.read(self.path)
        if manifest == self.manifest:
            return self
        run = Run(self.path, manifest)
        run.corpus = self.corpus
        run.sentences = self.sentences
        run.activations = self.activations
        return run.reread() if run.lacks_rows else run

    def reread(self) -> "Run":
        """Return the run with its corpus as it is now."""
        return Run(self.path, self.manifest)

    @property
    def stages(self) -> list[SentenceStage]:
        """The stages that have begun."""
        begun = {SentenceStage.TRAINING: self.manifest.max_loss, SentenceStage.RECORDING: self.manifest.pooling}
        return [stage for stage in SentenceStage if begun[stage]]

    def table(self, stage: SentenceStage) -> VectorTable:
        return self.sentences if stage is SentenceStage.TRAINING else self.activations

    @cached_property
    def corpus(self) -> pa.Table:
        return self._read_corpus()

    def has(self, column: str) -> bool:
        return column in self.corpus.column_names

    @cached_property
    def held_out(self) -> pa.Table:
        """The rows that are kept for judging and testing. No vector is made from them, and refining reads none."""
        return self.corpus.filter(self.corpus["held_out"]) if self.has("held_out") else self.corpus[:0]

    @cached_property
    def available(self) -> pa.Table:
        """The rows that the run may take."""
        return self._without_held_out(self.short_rows)

    @cached_property
    def short_rows(self) -> pa.Table:
        """The rows that pass `--max-chars`."""
        max_chars = self.manifest.max_chars
        if not max_chars:
            return self.corpus
        is_short = pc.less(pc.utf8_length(self.corpus["text"]), max_chars)
        if self.has("model_written"):
            is_short = pc.or_(is_short, self.corpus["model_written"])
        if self.has("pair") and self.manifest.whole_pairs:
            pairs = self.corpus["pair"].to_pylist()
            labels = self.corpus["label"].to_pylist()
            is_short = pa.array(in_whole_pairs(is_short.to_pylist(), pairs, labels))
        rows = self.corpus.filter(is_short)
        if not self.manifest.even_sample:
            return rows
        return rows.take(pa.array(round_robin(rows["label"].to_pylist()), pa.int64()))

    @cached_property
    def selection(self) -> pa.Table:
        """The run's sentences. `--limit` counts a long text once."""
        return in_sentences(_first(self.available, self.manifest.limit)).filter(self._fits())

    @cached_property
    def skipped(self) -> pa.Table:
        """The rows that would be in the `selection`, but have no tokens or too many, or a refused prompt."""
        return in_sentences(_first(self.available, self.manifest.limit)).filter(~self._fits())

    @cached_property
    def activation_selection(self) -> pa.Table:
        """The sentences that the `activation` method averages."""
        if not self.manifest.activation_limit:
            return self.selection
        return in_sentences(self._rows_for_activations()).filter(self._fits())

    @cached_property
    def uncut(self) -> pa.Table:
        """The long texts that the run takes, and that have not been cut into sentences yet."""
        taken = [_first(self.available, self.manifest.limit)]
        if self.manifest.activation_limit:
            taken.append(self._rows_for_activations())
        long_texts = pa.concat_tables(taken).filter(self._is_long())
        return long_texts.filter(pc.field("cuts") == "") if self.has("cuts") else long_texts

    @property
    def lacks_written_rows(self) -> bool:
        return self.manifest.has_written_rows and not self.has("model_written")

    @property
    def lacks_rows(self) -> bool:
        """Whether the sentences are not all known yet."""
        return self.lacks_written_rows or len(self.uncut) > 0

    @cached_property
    def recorded_only(self) -> pa.Table:
        """The rows of `activation_selection` that are not in the `selection`."""
        return self.activation_selection.filter(~pc.field("id").isin(self.selection["id"].combine_chunks()))

    @cached_property
    def recording_selection(self) -> pa.Table:
        """All the rows that are recorded. `activation-matched` needs those of the `selection` too."""
        return pa.concat_tables([self.selection, self.recorded_only])

    @cached_property
    def used_rows(self) -> pa.Table:
        """The corpus rows that have a sentence in the `recording_selection`, in its order."""
        ids = pc.utf8_slice_codeunits(self.recording_selection["id"], 0, ID_CHARS).unique()
        return self.corpus.take(pc.index_in(ids, self.corpus["id"].combine_chunks()))

    @cached_property
    def long_texts(self) -> int:
        """How many of the run's texts are cut into sentences."""
        return len(self.used_rows.filter(pc.field("cuts") != "")) if self.has("cuts") else 0

    @cached_property
    def refining_rows(self) -> pa.Table:
        """The rows that refining's judge is fitted on: every second row of each class, counting from the end.

        The comparison's judges get the other rows, and also the row of a class that has only one.
        """
        rows = self._without_held_out(self.corpus)
        tables = []
        for label in known_classes(self).values():
            class_rows = rows.filter(pc.field("label") == label)
            every_second = range(len(class_rows) - 1, -1, -2)
            most = REFINING_ROWS if len(class_rows) > 1 else 0
            tables.append(class_rows.take(pa.array(every_second[:most], pa.int64())))
        return pa.concat_tables(tables)

    @cached_property
    def written(self) -> pa.Table:
        """The rows that the model wrote."""
        return self.corpus.filter(self.corpus["model_written"]) if self.has("model_written") else self.corpus[:0]

    @cached_property
    def neutral(self) -> str | None:
        """The label of the class that the model writes as a contrast to the user's, if any."""
        if not self.manifest.has_written_rows:  # which spares reading the corpus
            return None
        if self.manifest.descriptions:
            return neutral_label(list(self.manifest.descriptions))
        user_rows = self.corpus.filter(~pc.field("model_written")) if self.has("model_written") else self.corpus
        return neutral_label([user_rows["label"][0].as_py()])

    def kept(self) -> pa.Table:
        """Return the run's sentences that pass the loss filter."""
        max_loss = self.manifest.loss_filter or 0
        kept_ids = {key for key, outcome in self.sentences.refresh().items() if outcome.loss < max_loss}
        return rows_with_ids(self.selection, kept_ids)

    def trained_ids(self) -> set[str]:
        """Return the ids that need no more training. One that ran out of steps needs more if `--max-steps` grows."""
        manifest = self.manifest
        recipe = recipe_of(manifest.recipe, manifest.recipe_version)
        max_loss = manifest.max_loss or 0
        max_steps = manifest.max_steps or 0
        stops_when_exact = recipe and recipe.stops_when_exact
        return {
            key
            for key, (loss, steps, exact) in self.sentences.refresh().items()
            if loss < max_loss or steps >= max_steps or math.isinf(loss) or (exact and stops_when_exact)
        }

    def recorded_ids(self) -> set[str]:
        return set(self.activations.refresh())

    def torn_files(self) -> set[Path]:
        return set(self.path.glob("torn/*"))

    def worker_files(self) -> list[Path]:
        return list(self.path.glob(f"{WORKER_FILE}*"))

    def clear_drafts(self) -> None:
        """Delete what killed workers left behind. A recent file may be a live worker's."""
        for draft in (*self.path.rglob(DRAFT_PATTERN), *self.worker_files()):
            with unless_gone():
                if time.time() - draft.stat().st_mtime > ABANDONED_SECONDS:
                    draft.unlink()

    def _without_held_out(self, rows: pa.Table) -> pa.Table:
        return rows.filter(~pc.field("held_out")).drop_columns("held_out") if self.has("held_out") else rows

    def _rows_for_activations(self) -> pa.Table:
        rows = self._without_held_out(self.corpus).filter(self._fits() | self._is_long())
        return _first(rows, self.manifest.activation_limit)

    def _is_long(self) -> pc.Expression:
        """Whether a row is to be cut into sentences."""
        return pc.scalar(False) if self.manifest.whole_texts else pc.field("tokens") > LONG_TEXT

    def _fits(self) -> pc.Expression:
        """Whether the model can read a row: it has tokens but not too many, and its prompt was not refused."""
        fits = (pc.field("tokens") > 0) & (pc.field("tokens") <= self.manifest.max_sentence_tokens)
        context_tokens = self.manifest.context_tokens
        if context_tokens and self.has("prompt_tokens"):
            fits &= pc.field("prompt_tokens") + pc.field("tokens") <= context_tokens
        fits |= self._is_long()  # which will fit once it is cut
        if self.has("refusal"):
            fits &= pc.field("refusal") == ""
        return fits


def rows_with_ids(rows: pa.Table, ids: Container[str]) -> pa.Table:
    return rows.filter(pa.array([key in ids for key in rows["id"].to_numpy()], pa.bool_()))


def _first(rows: pa.Table, limit: int | None) -> pa.Table:
    return rows.slice(0, min(limit or len(rows), len(rows)))


def sentence_groups(max_loss: float, rows: pa.Table) -> list[Group]:
    return _groups(rows["id"].to_pylist(), rows["label"].to_pylist(), rows["loss"].to_pylist(), max_loss)


class ActivationGroups:
    """An activation counts as kept if its sentence is known to be, so that `activation-matched` has sums too.

    This holds no `Run`. The cycle would keep a run's tables in memory until the garbage collector came by.
    """

    def __init__(self, max_loss: float, sentences: VectorTable, corpus: Callable[[], pa.Table]) -> None:
        self._max_loss = max_loss
        self._sentences = sentences
        self._corpus = corpus

    def __call__(self, rows: pa.Table) -> list[Group]:
        ids = rows["id"].to_pylist()
        outcomes = self._sentences.outcomes
        sorted_ids, sorted_labels = self._labels_by_id
        text_ids = np.array([text_id(key) for key in ids], bytes)
        labels = sorted_labels.take(sorted_ids.searchsorted(text_ids)).to_pylist()
        losses = [outcomes[key].loss if key in outcomes else math.inf for key in ids]
        return _groups(ids, labels, losses, self._max_loss)

    @cached_property
    def _labels_by_id(self) -> tuple[np.ndarray, pa.Array]:
        """The corpus's ids in sorted order, and their labels. These take a fraction of a dict's memory."""
        rows = self._corpus().select(["id", "label"]).sort_by("id")
        ids = rows["id"].combine_chunks().cast(pa.binary(ID_CHARS))
        return np.frombuffer(ids.buffers()[1], f"S{ID_CHARS}", len(ids)), rows["label"].combine_chunks()


def _groups(ids: Sequence[str], labels: Sequence[str], losses: Sequence[float], max_loss: float) -> list[Group]:
    return [Group(label, loss < max_loss, half_of(key)) for key, label, loss in zip(ids, labels, losses, strict=True)]


def known_classes(run: Run) -> dict[str, str]:
    """Return the run's labels in sorted order, keyed by their folded names."""
    labels = set(run.recording_selection["label"].unique().to_pylist())
    if run.lacks_written_rows:
        labels |= {*(run.manifest.descriptions or ()), run.neutral}
    return {folded(label): label for label in sorted(labels)}


def neutral_label(labels: Sequence[str]) -> str:
    taken = {label.casefold() for label in labels}
    for label in NEUTRAL_LABELS:
        if label not in taken:
            return label
    return f"not {max(labels, key=len)}"


def named_classes(flag: str, names: list[str], known: dict[str, str]) -> list[str]:
    for name in names:
        if folded(name) not in known:
            raise no_class(flag, name, known)
    return sorted({known[folded(name)] for name in names})


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def no_class(flag: str, text: str, known: dict[str, str]) -> InputError:
    return InputError(f"{flag} {text!r} names no class. Choose from: {printable(listed(known.values()))}.")
