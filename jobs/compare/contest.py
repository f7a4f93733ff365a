"""The part of a comparison that needs no run: from vectors and examples of their styles to a verdict."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from jobs.compare.cache import ComparisonCache
from jobs.compare.candidates import Candidate
from jobs.compare.comparison import Comparison, ComparisonProtocol, JudgeAccuracy
from jobs.compare.diagnostics import costs, geometry
from jobs.compare.held_out import JudgeRows
from jobs.compare.judges import answers_as_examples, load_judges
from jobs.compare.notes import notes_on_comparison
from jobs.run.workload import ComparisonSize
from jobs.settings import ComparisonSettings
from steering.errors import InputError
from steering.evaluation.answering import Answerer
from steering.evaluation.baselines import RANDOM, UNSTEERED
from steering.evaluation.bench import Bench, MethodAndLabel
from steering.evaluation.encoders import load_embedder
from steering.evaluation.evaluate import DEFAULT_BASELINES, Evaluation, MethodVectors, evaluate
from steering.model.continuation import STILL_REASONING
from steering.model.dtype_names import dtype_name
from steering.model.edits import ADD
from steering.model.language_model import LanguageModel

log = logging.getLogger(__name__)


class StyleSources(NamedTuple):
    """The texts from which the judges learn each class's style."""

    rows: JudgeRows
    requests: Mapping[str, str]  # for the classes that have no rows. An empty one gives the model's plain answers


class Contest:
    def __init__(
        self,
        lm: LanguageModel,
        candidates: Sequence[Candidate],
        protocol: ComparisonProtocol,
        settings: ComparisonSettings,
        sources: StyleSources,
        cache: ComparisonCache,
    ) -> None:
        """Check that the model has room for every prompt. Nothing is answered yet."""
        self._candidates = candidates
        self._settings = settings
        self._sources = sources
        self._cache = cache
        # The other baselines ask for the style, so they do not apply when it is being removed.
        baselines = DEFAULT_BASELINES if protocol.mode == ADD else [RANDOM]
        self._baselines = [name for name in baselines if settings.compares(name)]

        layers: set[int] = set()
        for candidate in candidates:
            for style in candidate.styles.values():
                if protocol.mode == ADD and style.mode != ADD:
                    raise InputError(
                        f"The direction {candidate.name} is meant to be taken out. Give --mode {style.mode}."
                    )
                layers.update(style.layers)
        self._answerer = Answerer(
            lm,
            sorted(layers),
            settings.prompt_template,
            settings.system,
            settings.answer_tokens,
            cache.store,
            settings.answer_only,
            settings.thinking,
            cache.meter,
        )
        self._protocol = self._with_readable_chats(protocol)
        self._answerer.require_room(self._protocol.prompts_and_questions(), protocol.ask.values())
        self._whole_size = self._size(self.vectors, self._baselines)
        cache.expect(self._whole_size)

    @property
    def vectors(self) -> list[MethodAndLabel]:
        """Return each vector's method and label, with a class's vectors together."""
        vectors = []
        for label in self._protocol.toward:
            vectors += [(candidate.name, label) for candidate in self._candidates if label in candidate.styles]
        return vectors

    def sweep(self, vectors: Collection[MethodAndLabel]) -> None:
        """Generate all the answers that these vectors need, so that `compare` finds them in the cache.

        Some baselines depend on a class's best vector, so they are answered only if `vectors` has whole classes.
        """
        labels = {label for _, label in vectors}
        has_whole_classes = all((method, label) in vectors for method, label in self.vectors if label in labels)
        baselines = self._baselines if has_whole_classes else []
        bench, _ = self._bench_and_accuracies
        requests = {label: request for label, request in bench.requests.items() if label in labels}
        methods = []
        for candidate in self._candidates:
            styles = {label: style for label, style in candidate.styles.items() if (candidate.name, label) in vectors}
            methods.append(replace(candidate.method_vectors(), styles=styles))
        with self._cache.meter.showing("Comparing", self._size(vectors, baselines).work):
            self._evaluate(methods, replace(bench, requests=requests), baselines)

    def compare(self, revision: str | None) -> tuple[Comparison, Bench]:
        """Return the comparison, and the bench on which more can be measured."""
        answerer = self._answerer
        protocol = self._protocol
        lm = answerer.lm
        names = [candidate.name for candidate in self._candidates]
        bench, accuracies = self._bench_and_accuracies
        methods = [candidate.method_vectors() for candidate in self._candidates]
        with self._cache.meter.showing("Comparing", self._whole_size.work - self._cache.work_done):
            evaluation = self._evaluate(methods, bench, self._baselines)

        tested = {row.method for row in evaluation.results}
        tested_baselines = [name for name in self._baselines if name in tested]
        notes = notes_on_comparison(self._candidates, lm.name, protocol, accuracies, evaluation)
        if answerer.ran_out:
            notes.append(STILL_REASONING)
        comparison = Comparison(
            **vars(evaluation),
            model=lm.name,
            revision=revision,
            dtype=dtype_name(lm.model.dtype),
            layers=list(answerer.layers),
            labels=protocol.toward,
            methods=[*names, *tested_baselines, UNSTEERED],
            protocol=protocol,
            judges=accuracies,
            cost=costs(self._candidates, [*evaluation.answers, *evaluation.fact_answers]),
            geometry=geometry(self._candidates, self._cache),
            notes=notes,
        )
        return comparison, bench

    @cached_property
    def _bench_and_accuracies(self) -> tuple[Bench, list[JudgeAccuracy]]:
        answerer = self._answerer
        protocol = self._protocol
        sources = self._sources
        lm = answerer.lm
        names = ", ".join(candidate.name for candidate in self._candidates)
        log.info("Comparing %s on %s (%s)", names, lm.device, dtype_name(lm.model.dtype))

        # Where a style is to be removed, the system prompt asks for it, and would leave the judge no plain answers.
        writer = answerer if protocol.mode == ADD else answerer.without_system()
        texts = sources.rows.texts | answers_as_examples(writer, protocol, sources.requests)
        embed = load_embedder(self._settings.embedder, lm.device)
        rows = sources.rows._replace(texts=texts)
        judges, accuracies = load_judges(rows, protocol, self._settings, embed, answerer)
        bench = Bench(
            answerer=answerer,
            prompts=protocol.prompts,
            facts=protocol.facts,
            exercises=protocol.exercises,
            judges=judges,
            embed=embed,
            examples=texts,
            requests={label: protocol.ask[label] for label in protocol.toward},
            mode=protocol.mode,
            is_judge_weak=accuracies[0].is_weak(len(protocol.labels)),
        )
        return bench, accuracies

    def _evaluate(self, methods: Sequence[MethodVectors], bench: Bench, baselines: Collection[str]) -> Evaluation:
        return evaluate(methods, bench, self._protocol.strengths or (), self._protocol.shares or (), baselines)

    def _size(self, vectors: Collection[MethodAndLabel], baselines: Collection[str]) -> ComparisonSize:
        protocol = self._protocol
        labels = {label for _, label in vectors}
        return ComparisonSize(
            vectors=len(vectors),
            baselines=len(baselines) * len(labels),
            answer_tokens=self._answerer.max_new_tokens,
            fixed_strengths=len(protocol.strengths or ()) + len(protocol.shares or ()),
            sweep_prompts=len(protocol.prompts[0].sweep),
            test_prompts=sum(len(prompts.test) for prompts in protocol.prompts if not prompts.is_added_chats),
            chats=sum(len(prompts.test) for prompts in protocol.prompts if prompts.is_added_chats),
            sweep_facts=len(protocol.facts.sweep),
            test_facts=len(protocol.facts.test),
            exercises=len(protocol.exercises.test),
        )

    def _with_readable_chats(self, protocol: ComparisonProtocol) -> ComparisonProtocol:
        """Leave out the bundled chats that the model cannot read, since they are not the user's mistake."""
        deciding, *others = protocol.prompts
        prompt_sets = [deciding]
        for prompts in others:
            if prompts.is_added_chats:
                readable = [chat for chat in prompts.test if self._answerer.can_answer(chat, protocol.ask.values())]
                prompts = replace(prompts, test=readable)
            if prompts.test:
                prompt_sets.append(prompts)
        return replace(protocol, prompts=prompt_sets)
