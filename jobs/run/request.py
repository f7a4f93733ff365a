"""What a command asks of a run, checked as far as is possible without the model's weights."""

import hashlib
import os
import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from jobs.corpus import Corpus, Row
from jobs.corpus.chats import messages_of
from jobs.corpus.corpus import digest, held_out_ids, short_enough
from jobs.run import corpus_file, manifest
from jobs.run.files import paths_in
from jobs.run.folder import Run
from jobs.run.manifest import Manifest, merged, reconciled
from jobs.run.model import fingerprint_of, located, with_model_of
from jobs.run.written import count_of_orders, neutral_rows, orders, rows_of
from jobs.settings import DEFAULT_MODEL, JobSettings, SampleSettings, SentenceStage
from jobs.settings.grid import GRID
from jobs.wording import printable
from steering.errors import InputError
from steering.model import architecture
from steering.model.architecture import choose_layers
from steering.model.chat import RefusedChat
from steering.model.devices import choose_device
from steering.model.dtype_names import dtype_name
from steering.model.language_model import MAX_SENTENCE_TOKENS, LanguageModel
from steering.model.loading import cached_commit, load_config
from steering.model.sentences import start_context
from steering.model.start import residual_rms
from trainer.plan import make_plan
from trainer.recipes import FAST, MAX_LOSS, RECIPES, recipe_of

# What may be in a folder before the run begins: `submit`'s script and logs.
BEFORE_THE_RUN = ("slurm",)

_SEED = re.compile(r"(?<![^_])seed--?\d+")  # in the name of a grid's run

MOST_FILES = 100
MOST_BYTES = 1 << 30


@dataclass
class Request:
    """A checked request. Making one writes nothing, so bad input leaves a run as it was."""

    settings: JobSettings
    stages: Sequence[SentenceStage]
    fingerprint: str | None
    corpus: Corpus | None  # None when the run's own copy serves
    model: str
    revision: str | None
    dtype: str | None
    run: Run | None = None  # the existing run as the settings extend it; None while run.json or its corpus is missing
    stored: Manifest | None = None  # with the model's present name
    is_moved: bool = False
    methods: Sequence[str] = ()  # to make on request

    @classmethod
    def checked(cls, settings: JobSettings, stages: Sequence[SentenceStage]) -> "Request":
        stored = _stored_manifest(settings.out)
        rows = corpus_file.read_if_whole(settings.out, stored) if stored else None
        if stored and rows is None and stored.sources and not settings.data:
            raise corpus_file.damaged(settings.out, stored)
        if stored and settings.describe and settings.descriptions != stored.descriptions:
            raise InputError(
                "The run was begun without this --describe. Leave it out to resume, or give another --out."
            )
        if rows is not None and not settings.data:
            _require_no_reading_flags(settings)

        data_fingerprint = fingerprint(settings)
        is_same_data = stored and data_fingerprint and data_fingerprint == stored.fingerprint
        can_use_stored_rows = rows is not None and (not settings.data or is_same_data)
        corpus = None if can_use_stored_rows else _corpus(settings, stored)
        choose_device(settings.device)

        if stored:
            current = located(stored, settings.model, settings.revision)
            request = cls(
                settings,
                stages,
                data_fingerprint,
                corpus,
                model=current.model,
                revision=current.revision,
                dtype=current.dtype,
                stored=current,
                is_moved=current != stored,
            )
            requested = request._applied_to(current)
            if rows is not None:
                request.run = Run(settings.out, requested)
                request.run.corpus = rows
            return request

        assert corpus
        _require_two_classes(corpus, settings)
        model = settings.model or DEFAULT_MODEL
        config = load_config(model, revision=settings.revision, trust_remote_code=settings.trust_remote_code)
        choose_layers(settings.layers, architecture.depth(config))
        revision = cached_commit(model, settings.revision)
        return cls(settings, stages, data_fingerprint, corpus, model, revision, settings.dtype)

    @property
    def path(self) -> Path:
        return self.settings.out

    @property
    def sources(self) -> list[str]:
        return [word if isinstance(word, str) else "data in memory" for word in self.settings.data]

    def with_stages(self, stages: Sequence[SentenceStage], methods: Sequence[str] = ()) -> "Request":
        request = replace(self, stages=stages, methods=methods)
        if self.run and self.stored:
            request.run = Run(self.path, request._applied_to(self.stored))
        return request

    def preview(self) -> Run:
        """Return the run as far as it is known without weights or tokenizer, for checks before a job is queued."""
        if self.run:
            return self.run
        assert self.corpus
        config = load_config(self.model, revision=self.revision, trust_remote_code=self.settings.trust_remote_code)
        layers = choose_layers(self.settings.layers, architecture.depth(config))
        sketch = self._unmeasured(layers, config)
        run = Run(self.path, self._applied_to(self.stored or sketch))
        run.corpus = corpus_file.table(self._rows_in_outline(run.manifest), run.manifest, None, {})
        return run

    def new_manifest(self, lm: LanguageModel) -> Manifest:
        """Return a new run's manifest. Under ZeRO-3 a worker that found the run measures too, to stay in lockstep."""
        plan = make_plan(lm, self.settings.recipe or FAST.name, self.settings.layers)
        return replace(
            self._unmeasured(plan.layers, lm.model.config),
            id=uuid.uuid4().hex,
            model_fingerprint=fingerprint_of(self.model, self.revision),
            dtype=dtype_name(lm.model.dtype),
            date=lm.date,
            chat_template=self._template_digest(lm),
            start_ids=list(plan.start_ids),
            residual_rms=residual_rms(lm, plan.layers),
            step_sizes=list(plan.step_sizes),
            max_sentence_tokens=lm.max_sentence_tokens(plan.start_ids),
            context_tokens=architecture.context_length(lm.model.config),
        )

    def begin(self, proposal: Manifest) -> Run:
        """Create the run, without its corpus. Of workers that start together the first wins, and all go by it."""
        if not self.stored:
            self._applied_to(proposal).write(self.path, first_wins=True)
        self.settings = replace(self.settings, dtype=proposal.dtype)  # the winner may have chosen another
        requested = self._applied_to(self.stored or Manifest.read(self.path))
        self.run = Run(self.path, requested)
        return self.run

    def commit(self) -> bool:
        """Store any extensions, and say if there were some. Another job may have extended the file meanwhile."""
        assert self.run
        stored = self.run.as_stored().manifest
        base = with_model_of(stored, self.run.manifest) if self.is_moved else stored
        requested = merged(base, self.run.manifest)
        if requested != stored:
            requested.write(self.path)
        return requested != stored

    def _template_digest(self, lm: LanguageModel) -> str | None:
        """Return the chat template's digest, or None if no row goes through it. Raise if it refuses every prompt."""
        rows = self.corpus.rows if self.corpus else []
        prompts = [row.prompt for row in rows if row.prompt]
        if not prompts and _needs_written_rows(rows):
            prompts = ["Hello."]  # stands in for the prompts that the model writes from
        for number, prompt in enumerate(prompts, 1):
            try:
                start_context(lm, messages_of(prompt), ())
                return lm.chat.digest
            except RefusedChat as fault:
                if number == len(prompts):
                    raise InputError(f"No prompt of the run reaches {self.model}. {fault}") from fault
        return None

    def _unmeasured(self, layers: Sequence[int], config: Any) -> Manifest:
        recipe = RECIPES[self.settings.recipe or FAST.name]
        rows = self.corpus.rows if self.corpus else []
        sibling = _other_seed(self.path)
        return Manifest(
            model=self.model,
            revision=self.revision,
            revision_name=self.settings.revision,
            dtype=self.dtype or "",
            layers=list(layers),
            recipe=recipe.name,
            recipe_version=recipe.version,
            seed=self.settings.seed or 0,
            corpus=digest(rows),
            sources=self.sources,
            fingerprint=self.fingerprint,
            descriptions=self.settings.descriptions or None,
            neutral_rows=neutral_rows(rows, self.settings.limit, self.settings.max_chars),
            max_chars=self.settings.max_chars,
            limit=self.settings.limit,
            hold_out=sibling.hold_out if sibling and self.settings.hold_out is None else self.settings.held_out_share,
            whole_texts=bool(self.settings.whole_texts or (sibling and sibling.whole_texts)),
            width=architecture.width(config),
            start_ids=[],
            residual_rms=[],
            step_sizes=[],
            max_sentence_tokens=MAX_SENTENCE_TOKENS,
        )

    def _available(self, stored: Manifest) -> int:
        """Count the rows that the run may take. DATA is used if it was read, since the run's copy may be damaged."""
        if not self.corpus:
            run = Run(self.path, stored)
            unwritten = count_of_orders(stored) if run.lacks_written_rows else 0
            return len(run.available) + unwritten
        rows = self._rows_in_outline(stored)
        held_out = held_out_ids(rows, stored.hold_out, stored.max_chars)
        return sum(row.id not in held_out for row in short_enough(rows, stored.max_chars))

    def _rows_in_outline(self, manifest: Manifest) -> list[Row]:
        """Return DATA's rows, and a placeholder for each row that the model writes."""
        assert self.corpus
        asked = orders(manifest, self.corpus.rows)
        placeholders = [str(number) for number in range(len(asked))]
        return self.corpus.rows + rows_of(asked, placeholders)

    def _applied_to(self, stored: Manifest) -> Manifest:
        """Return the stored settings as this request extends them, or raise if it contradicts them."""
        self._require_same_corpus(stored)
        requested = reconciled(stored, self.settings, partial(self._available, stored))
        requested = replace(requested, methods=sorted({*requested.methods, *self.methods}))
        if SentenceStage.TRAINING in self.stages:
            requested = _with_training_defaults(requested)
        if SentenceStage.RECORDING in self.stages:
            requested = replace(requested, pooling=requested.pooling or "last")
        return requested

    def _require_same_corpus(self, stored: Manifest) -> None:
        if not self.corpus:
            return
        corpus_digest = digest(self.corpus.rows)
        if corpus_digest != stored.corpus:
            stored_name = "model-written" if stored.descriptions else _named(stored.sources)
            raise InputError(
                f"The run's corpus is {stored_name} (digest {stored.corpus[:8]}), but "
                f"{_named(self.sources)} has other rows (digest {corpus_digest[:8]}). Leave DATA out to resume with "
                "the run's own copy, or give another --out."
            )


def _with_training_defaults(requested: Manifest) -> Manifest:
    recipe = recipe_of(requested.recipe, requested.recipe_version)
    if not recipe:
        raise InputError(
            f"The run was trained with version {requested.recipe_version} of the {requested.recipe} recipe, which "
            "this stylevec does not have. Go on with the stylevec that began it, or a new --out."
        )
    max_loss = requested.max_loss or MAX_LOSS
    max_steps = requested.max_steps or recipe.max_steps
    return replace(requested, max_loss=max_loss, loss_filter=requested.loss_filter or max_loss, max_steps=max_steps)


def _stored_manifest(path: Path) -> Manifest | None:
    if path.exists() and not path.is_dir():
        raise InputError(f"--out {path} is a file. Name a new or empty folder, or an existing run.")
    names = [child.name for child in path.iterdir()] if path.is_dir() else []
    if (path / manifest.NAME).exists():  # after the listing, so a run that has just begun is not taken for clutter
        return Manifest.read(path)
    others = [name for name in names if not name.startswith(".") and name not in BEFORE_THE_RUN]
    if others:
        raise InputError(
            f"--out {path} is not a run and holds other files, such as {printable(min(others))}. "
            "Name a new or empty folder."
        )
    return None


def _other_seed(path: Path) -> Manifest | None:
    """Return a run of the same grid that differs only in its seed. A new seed takes its values for flags left out."""
    if not (path.parent / GRID).exists() or not _SEED.search(path.name):
        return None
    for other in sorted(path.parent.glob(f"*/{manifest.NAME}")):
        if _SEED.sub("", other.parent.name) == _SEED.sub("", path.name):
            with suppress(InputError):
                return Manifest.read(other.parent)
    return None


def _corpus(settings: JobSettings, stored: Manifest | None) -> Corpus:
    if not settings.data and (settings.describe or (stored and stored.descriptions)):
        return Corpus([], [], [], [])
    return settings.read_corpus()


def _require_no_reading_flags(settings: JobSettings) -> None:
    reading_flags = settings.reading.given()
    if reading_flags:
        flag, _ = reading_flags[0]
        raise InputError(f"{flag} says how to read DATA, and none was given. Leave it out, or name DATA.")


def _require_two_classes(corpus: Corpus, settings: JobSettings) -> None:
    labels = {row.label for row in settings.sample(corpus)}
    is_written = _needs_written_rows(corpus.rows)
    if is_written and settings.zero3:
        raise InputError(
            "A sharded model does not write rows. Begin the run with --device-map auto, stop it once it trains, and "
            "resume it with --zero3."
        )
    if is_written and settings.limit == 1:
        raise InputError("The run would have only one class. Raise --limit.")
    class_count = len(labels) + 1 if is_written else len(labels)
    if corpus.rows and class_count < 2:
        shortfall = f"only one class, {printable(labels.pop())}" if labels else "no sentence"
        raise InputError(
            f"The run would have {shortfall}, and a style vector sets one class against the others. "
            "Raise --limit or --max-chars."
        )


def _needs_written_rows(rows: Sequence[Row]) -> bool:
    """The model writes rows when DATA has fewer than two classes."""
    return len({row.label for row in rows}) < 2


def _named(sources: list[str]) -> str:
    return " ".join(sources) or "the bundled sample"


def fingerprint(settings: SampleSettings) -> str | None:
    """Return a digest of DATA and its flags, so that a resume can skip parsing, or None for a source like a pipe."""
    files = [_plain_files(word) if isinstance(word, str) else [] for word in settings.data]
    if not files or not all(files):
        return None
    description = repr((list(settings.data), settings.reading.given(), files))
    hasher = hashlib.sha256(description.encode(errors="backslashreplace"))
    for path in chain.from_iterable(files):
        with path.open("rb") as file:
            hasher.update(hashlib.file_digest(file, "sha256").digest())
    return hasher.hexdigest()[:32]


def _plain_files(word: str) -> list[Path]:
    """Return the files that a word of DATA names, or none unless they are a few readable files of modest size."""
    try:
        files = []
        for place in paths_in(word):
            files += sorted(place.iterdir()) if place.is_dir() else [place]
        if len(files) > MOST_FILES or not all(path.is_file() and os.access(path, os.R_OK) for path in files):
            return []
        total_bytes = sum(path.stat().st_size for path in files)
        return files if total_bytes <= MOST_BYTES else []
    except OSError:  # the reader will say what is wrong
        return []
