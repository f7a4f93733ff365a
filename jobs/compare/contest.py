"""The part of a comparison that needs no run: from vectors and examples of their styles to a verdict and its files."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from jobs.compare.cache import ComparisonCache
from jobs.compare.candidates import Candidate
from jobs.compare.comparison import Comparison, Protocol, write_answers, write_facts, write_json
from jobs.compare.diagnostics import costs, geometry
from jobs.compare.held_out import JudgeRows
from jobs.compare.judges import answers_as_examples, load_judges
from jobs.compare.notes import notes_on
from jobs.compare.report import write_report
from jobs.run.folder import Run
from jobs.settings import ComparisonSettings
from steering.evaluation.answering import Answerer
from steering.evaluation.baselines import UNSTEERED
from steering.evaluation.bench import Bench
from steering.evaluation.encoders import load_embedder
from steering.evaluation.evaluate import BASELINES, evaluate
from steering.model.continuation import STILL_REASONING
from steering.model.dtype_names import dtype_name
from steering.model.language_model import LanguageModel

log = logging.getLogger(__name__)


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
        cache: ComparisonCache,
    ) -> None:
        """Check that the model has room for every prompt. Nothing is answered yet."""
        self._candidates = candidates
        self._settings = settings
        self._cache = cache
        layers = {layer for candidate in candidates for style in candidate.styles.values() for layer in style.layers}
        self._answerer = Answerer(
            lm,
            sorted(layers),
            settings.prompt_template,
            settings.system,
            settings.max_new_tokens,
            cache.store,
            settings.answer_only,
            settings.thinking,
        )
        self._protocol = self._with_readable_chats(protocol)
        prompts = [prompt for kind in self._protocol.prompts for prompt in kind.sweep + kind.test]
        questions = [fact.question for fact in protocol.facts.sweep + protocol.facts.test]
        self._answerer.require_room([*prompts, *questions], protocol.ask.values())

    def hold(self, sources: StyleSources, revision: str | None) -> tuple[Comparison, Bench]:
        """Return the comparison, and the bench on which more can be measured."""
        answerer, protocol, settings = self._answerer, self._protocol, self._settings
        lm = answerer.lm
        names = [candidate.name for candidate in self._candidates]
        log.info("Comparing %s on %s (%s)", ", ".join(names), lm.device, dtype_name(lm.model.dtype))

        texts = sources.rows.texts | answers_as_examples(answerer, protocol, sources.requests)
        embed = load_embedder(settings.embedding_model, lm.device)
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
            is_judge_weak=accuracies[0].is_weak(len(protocol.labels)),
        )
        entries = [candidate.entry() for candidate in self._candidates]
        baselines = [name for name in BASELINES if settings.compares(name)]
        evaluation = evaluate(entries, bench, protocol.strengths or (), protocol.shares or (), baselines)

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


def write_results(folder: Path, comparison: Comparison, run: Run | None = None) -> None:
    write_answers(folder, comparison.answers)
    write_facts(folder, comparison.fact_answers)
    write_json(folder, comparison)
    write_report(folder, comparison, run)
    for note in comparison.notes:
        log.warning("%s", note)
