"""The part of a comparison that needs no run: from vectors and examples of their styles to a verdict."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from jobs.compare.cache import ComparisonCache
from jobs.compare.candidates import Candidate
from jobs.compare.comparison import Comparison, JudgeAccuracy, Protocol
from jobs.compare.diagnostics import costs, geometry
from jobs.compare.held_out import JudgeRows
from jobs.compare.judges import answers_as_examples, load_judges
from jobs.compare.notes import notes_on
from jobs.settings import ComparisonSettings
from steering.errors import InputError
from steering.evaluation.answering import Answerer
from steering.evaluation.baselines import RANDOM, UNSTEERED
from steering.evaluation.bench import Arm, Bench
from steering.evaluation.encoders import load_embedder
from steering.evaluation.evaluate import BASELINES, Evaluation, MethodVectors, evaluate
from steering.model.continuation import STILL_REASONING
from steering.model.dtype_names import dtype_name
from steering.model.edits import ADD
from steering.model.language_model import LanguageModel

log = logging.getLogger(__name__)

USUAL_STRENGTHS = 4  # that a sweep tries for a vector


class StyleSources(NamedTuple):
    """What shows the judges each class."""

    rows: JudgeRows
    requests: Mapping[str, str]  # for the classes that have no rows. An empty one gives the model's plain answers


class Contest:
    def __init__(
        self,
        lm: LanguageModel,
        candidates: Sequence[Candidate],
        protocol: Protocol,
        settings: ComparisonSettings,
        sources: StyleSources,
        cache: ComparisonCache,
    ) -> None:
        """Check that the model has room for every prompt. Nothing is answered yet."""
        self._candidates = candidates
        self._settings = settings
        self._sources = sources
        self._cache = cache
        possible = BASELINES if protocol.mode == ADD else [RANDOM]  # a request asks for the style
        self._baselines = [name for name in possible if settings.compares(name)]
        for candidate in candidates if protocol.mode == ADD else ():
            for style in candidate.styles.values():
                if style.mode != ADD:
                    raise InputError(
                        f"The direction {candidate.name} is meant to be taken out. Give --mode {style.mode}."
                    )
        layers = {layer for candidate in candidates for style in candidate.styles.values() for layer in style.layers}
        self._answerer = Answerer(
            lm,
            sorted(layers),
            settings.prompt_template,
            settings.system,
            settings.answer_tokens,
            cache.store,
            settings.answer_only,
            settings.thinking,
        )
        self._protocol = self._with_readable_chats(protocol)
        prompts = [prompt for kind in self._protocol.prompts for prompt in kind.sweep + kind.test]
        questions = [fact.question for fact in protocol.facts.sweep + protocol.facts.test]
        self._answerer.require_room([*prompts, *questions], protocol.ask.values())
        cache.expect(self._expected_answers())

    @property
    def vectors(self) -> list[Arm]:
        """Each vector's method and label, with a class's vectors together."""
        labels = self._protocol.toward
        return [
            (candidate.name, label) for label in labels for candidate in self._candidates if label in candidate.styles
        ]

    def sweep(self, vectors: Collection[Arm]) -> None:
        """Answer all that these vectors need, so that `hold` finds it in the cache.

        Some baselines go by a class's best vector, so they are answered only if every class here has all its vectors.
        """
        labels = {label for _, label in vectors}
        has_whole_classes = all(vector in vectors for vector in self.vectors if vector[1] in labels)
        bench, _ = self._bench_and_accuracies
        requests = {label: request for label, request in bench.requests.items() if label in labels}
        entries = []
        for entry in (candidate.entry() for candidate in self._candidates):
            styles = {label: style for label, style in entry.styles.items() if (entry.name, label) in vectors}
            entries.append(replace(entry, styles=styles))
        self._evaluate(entries, replace(bench, requests=requests), self._baselines if has_whole_classes else [])

    def hold(self, revision: str | None) -> tuple[Comparison, Bench]:
        """Return the comparison, and the bench on which more can be measured."""
        answerer, protocol, baselines = self._answerer, self._protocol, self._baselines
        lm = answerer.lm
        names = [candidate.name for candidate in self._candidates]
        bench, accuracies = self._bench_and_accuracies
        evaluation = self._evaluate([candidate.entry() for candidate in self._candidates], bench, baselines)

        tested = {row.method for row in evaluation.results}
        notes = notes_on(self._candidates, lm.name, protocol, accuracies, evaluation)
        if answerer.ran_out:
            notes.append(STILL_REASONING)
        comparison = Comparison(
            **vars(evaluation),
            model=lm.name,
            revision=revision,
            dtype=dtype_name(lm.model.dtype),
            layers=list(answerer.layers),
            labels=protocol.toward,
            methods=[*names, *(name for name in baselines if name in tested), UNSTEERED],
            protocol=protocol,
            judges=accuracies,
            cost=costs(self._candidates, [*evaluation.answers, *evaluation.fact_answers]),
            geometry=geometry(self._candidates, self._cache),
            notes=notes,
        )
        return comparison, bench

    @cached_property
    def _bench_and_accuracies(self) -> tuple[Bench, list[JudgeAccuracy]]:
        answerer, protocol, settings, sources = self._answerer, self._protocol, self._settings, self._sources
        lm = answerer.lm
        names = ", ".join(candidate.name for candidate in self._candidates)
        log.info("Comparing %s on %s (%s)", names, lm.device, dtype_name(lm.model.dtype))

        # Where a style is to be removed, the system prompt asks for it, and would leave the judge no plain answers.
        writer = answerer if protocol.mode == ADD else answerer.without_system()
        texts = sources.rows.texts | answers_as_examples(writer, protocol, sources.requests)
        embed = load_embedder(settings.embedder, lm.device)
        judges, accuracies = load_judges(sources.rows._replace(texts=texts), protocol, settings, embed, answerer)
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

    def _evaluate(self, entries: Sequence[MethodVectors], bench: Bench, baselines: Collection[str]) -> Evaluation:
        return evaluate(entries, bench, self._protocol.strengths or (), self._protocol.shares or (), baselines)

    def _expected_answers(self) -> int:
        protocol = self._protocol
        strengths = len(protocol.strengths or ()) + len(protocol.shares or ()) or USUAL_STRENGTHS
        in_sweep = len(protocol.prompts[0].sweep) + len(protocol.facts.sweep)
        in_test = sum(len(kind.test) for kind in protocol.prompts) + len(protocol.facts.test)
        settings_tested = len(self.vectors) + len(self._baselines) * len(protocol.toward) + 1
        return (strengths * len(self.vectors) + 1) * in_sweep + settings_tested * in_test

    def _with_readable_chats(self, protocol: Protocol) -> Protocol:
        """The chats are ours, so one that the model cannot read is no mistake of the user's, and is left out."""
        deciding, *others = protocol.prompts
        kinds = [deciding]
        for prompts in others:
            if prompts.is_added_chats:
                readable = [chat for chat in prompts.test if self._answerer.can_answer(chat, protocol.ask.values())]
                prompts = replace(prompts, test=readable)
            if prompts.test:
                kinds.append(prompts)
        return replace(protocol, prompts=kinds)
