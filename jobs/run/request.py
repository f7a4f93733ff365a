"""What a command asks of a run, checked as far as is possible without the model's weights."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from jobs.corpus import Corpus, select
from jobs.run import corpus_file, manifest
from jobs.run.fingerprint import fingerprint
from jobs.run.folder import Run
from jobs.run.manifest import Manifest
from jobs.run.resuming import merged, reconciled
from jobs.run.same_model import fingerprint_of, located, with_model_of
from jobs.settings import DEFAULT_MODEL, JobSettings, Stage
from jobs.wording import printable
from steering.errors import InputError
from steering.model import architecture
from steering.model.devices import choose_device
from steering.model.dtype_names import dtype_name
from steering.model.language_model import MAX_SENTENCE_TOKENS, LanguageModel
from steering.model.layers import choose_layers
from steering.model.loading import cached_commit, load_config
from steering.model.start import residual_rms
from trainer.plan import make_plan
from trainer.recipes import FAST, MAX_LOSS, RECIPES, VERSIONS

# What may be in a folder before the run begins: `submit`'s script and logs.
BEFORE_THE_RUN = ("slurm",)


@dataclass
class Request:
    """Making one writes nothing, so bad input leaves a run as it was."""

    settings: JobSettings
    fingerprint: str | None
    corpus: Corpus | None  # None when the run's own copy serves
    model: str
    revision: str | None
    dtype: str | None
    run: Run | None = None  # the existing run as the settings extend it; None while run.json or its corpus is missing
    stored: Manifest | None = None  # with the model's present name
    is_moved: bool = False

    @classmethod
    def checked(cls, settings: JobSettings) -> "Request":
        stored = _stored_manifest(settings.out)
        rows = corpus_file.read_if_whole(settings.out, stored) if stored else None
        if stored and rows is None and stored.sources and not settings.data:
            raise corpus_file.damaged(settings.out, stored)
        if rows and not settings.data and (given := settings.reading.given()):
            raise InputError(f"{given[0][0]} says how to read DATA, and none was given. Leave it out, or name DATA.")
        found = fingerprint(settings)
        is_known = stored and rows and (not settings.data or (found and found == stored.fingerprint))
        corpus = None if is_known else settings.read_corpus()
        choose_device(settings.device)

        if stored:
            own = located(stored, settings.model, settings.revision)
            request = cls(settings, found, corpus, own.model, own.revision, own.dtype, None, own, own != stored)
            wished = request._applied_to(own)
            if rows:
                request.run = Run(settings.out, wished)
                request.run.corpus = rows
            return request

        assert corpus
        _require_two_classes(corpus, settings)
        model = settings.model or DEFAULT_MODEL
        config = load_config(model, revision=settings.revision, trust_remote_code=settings.trust_remote_code)
        choose_layers(settings.layers, architecture.depth(config))
        return cls(settings, found, corpus, model, cached_commit(model, settings.revision), settings.dtype)

    @property
    def path(self) -> Path:
        return self.settings.out

    @property
    def sources(self) -> list[str]:
        return [word if isinstance(word, str) else "data in memory" for word in self.settings.data]

    def preview(self) -> Run:
        """The run as far as it is known without weights or tokenizer, for checks before a job is queued."""
        if self.run:
            return self.run
        assert self.corpus
        config = load_config(self.model, revision=self.revision, trust_remote_code=self.settings.trust_remote_code)
        sketch = self._unmeasured(choose_layers(self.settings.layers, architecture.depth(config)), config)
        run = Run(self.path, self._applied_to(self.stored or sketch))
        run.corpus = corpus_file.table(self.corpus.rows, run.manifest.seed, lambda texts: [[0]] * len(texts))
        return run

    def measured(self, lm: LanguageModel) -> Manifest:
        """The manifest of a new run. Under ZeRO-3 a worker that has found the run measures too, to stay in lockstep."""
        plan = make_plan(lm, self.settings.recipe or FAST.name, self.settings.layers)
        return replace(
            self._unmeasured(plan.layers, lm.model.config),
            id=uuid.uuid4().hex,
            model_fingerprint=fingerprint_of(self.model, self.revision),
            dtype=dtype_name(lm.model.dtype),
            start_ids=list(plan.start_ids),
            residual_rms=residual_rms(lm, plan.layers),
            step_sizes=list(plan.step_sizes),
            max_sentence_tokens=lm.max_sentence_tokens(plan.start_ids),
        )

    def begin(self, lm: LanguageModel, proposal: Manifest) -> Run:
        """Create the run, or mend its corpus. Of workers that start together the first wins, and all go by it."""
        assert self.corpus
        if not self.stored:
            self._applied_to(proposal).write(self.path, first_wins=True)
        self.settings = replace(self.settings, dtype=proposal.dtype)  # the winner may have chosen another
        wished = self._applied_to(self.stored or Manifest.read(self.path))
        if not corpus_file.read_if_whole(self.path, wished):
            corpus_file.write(self.path, wished, self.corpus.rows, lm.encode)
        self.run = Run(self.path, wished)
        return self.run

    def commit(self) -> None:
        """Store the extensions. The file is read again, since another job may have extended it meanwhile."""
        assert self.run
        stored, own = self.run.as_stored().manifest, self.run.manifest
        wished = merged(with_model_of(stored, own) if self.is_moved else stored, own)
        if wished != stored:
            wished.write(self.path)

    def _unmeasured(self, layers: Sequence[int], config: Any) -> Manifest:
        recipe = RECIPES[self.settings.recipe or FAST.name]
        return Manifest(
            model=self.model,
            revision=self.revision,
            revision_name=self.settings.revision,
            dtype=self.dtype or "",
            layers=list(layers),
            recipe=recipe.name,
            recipe_version=recipe.version,
            seed=self.settings.seed or 0,
            corpus=corpus_file.digest(self.corpus.rows if self.corpus else []),
            sources=self.sources,
            fingerprint=self.fingerprint,
            max_chars=self.settings.max_chars,
            limit=self.settings.limit,
            even_sample=True,
            width=architecture.width(config),
            start_ids=[],
            residual_rms=[],
            step_sizes=[],
            max_sentence_tokens=MAX_SENTENCE_TOKENS,
        )

    def _available(self, stored: Manifest) -> int:
        """From DATA where it was read, since the run's copy may be what needs mending."""
        if not self.corpus:
            return len(Run(self.path, stored).available)
        return len(select(self.corpus.rows, seed=stored.seed, limit=None, max_chars=stored.max_chars))

    def _applied_to(self, stored: Manifest) -> Manifest:
        if self.corpus and (digest := corpus_file.digest(self.corpus.rows)) != stored.corpus:
            raise InputError(
                f"The run's corpus is {_named(stored.sources)} (digest {stored.corpus[:8]}), but "
                f"{_named(self.sources)} has other rows (digest {digest[:8]}). Leave DATA out to resume with the "
                "run's own copy, or give another --out."
            )
        wished = reconciled(stored, self.settings, partial(self._available, stored))
        if Stage.TRAINING in self.settings.stages:
            if not (recipe := VERSIONS.get((wished.recipe, wished.recipe_version))):
                raise InputError(
                    f"The run was trained with version {wished.recipe_version} of the {wished.recipe} recipe, which "
                    "this stylevec does not have. Go on with the stylevec that began it, or a new --out."
                )
            max_loss, max_steps = wished.max_loss or MAX_LOSS, wished.max_steps or recipe.max_steps
            wished = replace(wished, max_loss=max_loss, loss_filter=wished.loss_filter or max_loss, max_steps=max_steps)
        return replace(wished, pooling=wished.pooling or "last") if Stage.RECORDING in self.settings.stages else wished


def _stored_manifest(path: Path) -> Manifest | None:
    if path.exists() and not path.is_dir():
        raise InputError(f"--out {path} is a file. Name a new or empty folder, or an existing run.")
    names = [child.name for child in path.iterdir()] if path.is_dir() else []
    if (path / manifest.NAME).exists():  # after the listing, so a run that has just begun is not taken for clutter
        return Manifest.read(path)
    if others := [name for name in names if not name.startswith(".") and name not in BEFORE_THE_RUN]:
        raise InputError(
            f"--out {path} is not a run and holds other files, such as {printable(min(others))}. "
            "Name a new or empty folder."
        )
    return None


def _require_two_classes(corpus: Corpus, settings: JobSettings) -> None:
    labels = {row.label for row in settings.sample(corpus)}
    if len(labels) < 2:
        found = f"only one class, {printable(labels.pop())}" if labels else "no sentence"
        is_narrowed = len({row.label for row in corpus.rows}) > 1
        cure = "Raise --limit or --max-chars." if is_narrowed else "Add a second, such as neutral=FILE."
        raise InputError(f"The run would have {found}, and a style vector sets one class against the others. {cure}")


def _named(sources: list[str]) -> str:
    return " ".join(sources) or "the bundled sample"
