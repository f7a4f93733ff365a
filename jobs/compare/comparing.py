"""A run's comparison from start to end."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from jobs.compare.cache import ComparisonCache
from jobs.compare.candidates import (
    Candidate,
    contrast_candidate,
    file_candidate,
    model_of,
    other_runs,
    other_vectors,
    stored_candidates,
)
from jobs.compare.comparison import Comparison, ComparisonProtocol
from jobs.compare.contest import Contest, StyleSources
from jobs.compare.diagnostics import loss_histogram, probe_run, strongest_influences, written_samples
from jobs.compare.held_out import JudgeRows, judge_rows
from jobs.compare.notes import NO_PAIRS, notes_on_run
from jobs.compare.pairs import held_out_pairs, pair_shifts
from jobs.compare.protocol import checked_protocol, parse_class_values
from jobs.run.folder import Run, known_classes
from jobs.run.methods import REFINED
from jobs.run.private_facts import save_with_private_facts
from jobs.run.status import tally
from jobs.run.style_files import style_path
from jobs.run.styles import make_room, read_styles
from jobs.settings import ComparisonSettings, SentenceStage
from steering.errors import InputError
from steering.evaluation.baselines import CONTRAST, PROMPTED, UNSTEERED
from steering.evaluation.chat_judge import CHAT
from steering.evaluation.geometry import is_same
from steering.model.edits import ADD
from steering.model.language_model import LanguageModel
from steering.model.names import shared_name
from steering.style import HeldOutScores, StyleVector

log = logging.getLogger(__name__)


class RunComparison:
    def __init__(self, run: Run, settings: ComparisonSettings, load_lm: Callable[[], LanguageModel]) -> None:
        """Check the settings, and only then load the model. Nothing is answered yet."""
        self._run = run
        self._settings = settings
        protocol = checked_protocol(run, settings)
        self._protocol = protocol
        stored = _stored_candidates(run, settings, protocol)
        self._pairs = held_out_pairs(run, protocol.labels, settings.pairs)
        self._lm = load_lm()
        self._candidates = stored + _candidates_needing_model(run, settings, protocol, self._lm)
        if not any(candidate.styles for candidate in self._candidates):
            raise InputError(
                f"{run.path} has no style vector to compare. Check --methods, or train with a higher --max-loss."
            )
        self.cache = ComparisonCache.of_run(run)
        sources = _style_sources(run, protocol, self._candidates)
        self.contest = Contest(self._lm, self._candidates, protocol, settings, sources, self.cache)

    def finish(self) -> Comparison:
        """Generate the answers that no worker has cached, and store the verdict and the recommended strengths."""
        run = self._run
        manifest = run.manifest
        cache = self.cache
        cache.read_parts()
        comparison, bench = self.contest.compare(manifest.revision)
        has_fixed_strengths = bool(self._protocol.strengths)
        shifts, changes = pair_shifts(run, self._pairs, comparison, bench, cache, has_fixed_strengths)
        notes = [*notes_on_run(run), *comparison.notes]
        expects_pairs = self._settings.pairs or run.has("pair")
        if expects_pairs and not shifts and not manifest.descriptions:
            notes.append(NO_PAIRS)
        comparison = replace(
            comparison,
            model=manifest.model,
            layers=manifest.layers,
            recipe=manifest.recipe,
            notes=notes,
            learned_from=_learned_from(self._candidates),
            pairs=shifts,
            pair_changes=changes,
        )
        if run.stages:
            comparison = self._with_diagnostics(comparison)

        cache.merge()
        if self._protocol.mode == ADD:  # a stored strength is one at which to add the vector
            _store_recommendations(run, self._candidates, comparison)
        comparison.save(run.path)
        for note in comparison.notes:
            log.warning("%s", note)
        return comparison

    def _with_diagnostics(self, comparison: Comparison) -> Comparison:
        """Add what the run's sentence vectors and activations show."""
        run = self._run
        protocol = self._protocol
        probing = probe_run(run, self._candidates, protocol.labels, self._lm, self.cache)
        return replace(
            comparison,
            notes=comparison.notes + probing.notes,
            probe=probing.probe,
            roc=probing.roc,
            written=written_samples(run),
            influences=strongest_influences(run, protocol.toward, self.cache),
            losses=loss_histogram(run),
        )


def _stored_candidates(run: Run, settings: ComparisonSettings, protocol: ComparisonProtocol) -> list[Candidate]:
    """Return the vectors of this run and of those of --against."""
    others = other_runs(run, settings.against, protocol.labels)
    candidates = stored_candidates(run, others, protocol.toward)
    has_vectors = any(candidate.styles for candidate in candidates if candidate.is_from_this_run)
    if not has_vectors and not tally(run, SentenceStage.TRAINING).complete:
        raise InputError(
            f"{run.path} is unfinished and has no style vectors yet. Resume it, or make them from what it has with "
            "`stylevec aggregate`."
        )
    return [
        candidate for candidate in candidates if not candidate.is_from_this_run or settings.compares(candidate.name)
    ]


def _candidates_needing_model(
    run: Run, settings: ComparisonSettings, protocol: ComparisonProtocol, lm: LanguageModel
) -> list[Candidate]:
    """Return the vectors that need the model: those of --vector, for their residual share, and the contrast."""
    labelled_files = parse_class_values("--vector", settings.vector, known_classes(run), protocol.toward)
    by_method = other_vectors(labelled_files, model_of(run), settings)
    candidates = [file_candidate(name, files, lm) for name, files in by_method.items()]
    if protocol.contrast and settings.compares(CONTRAST) and run.stages:
        candidates.append(contrast_candidate(run, lm, protocol.contrast, protocol.toward))
    return candidates


def _style_sources(run: Run, protocol: ComparisonProtocol, candidates: Sequence[Candidate]) -> StyleSources:
    """Return the rows and requests from which the judges learn each style."""
    descriptions = run.manifest.descriptions
    if descriptions:
        # The model wrote this run's rows, and fresh whole answers show the same styles better.
        requests = {label: descriptions.get(label, "") for label in protocol.labels}
        return StyleSources(JudgeRows({}), requests)
    rivals = [candidate.run for candidate in candidates if candidate.run and not candidate.is_from_this_run]
    requests = {run.neutral: ""} if run.neutral and run.lacks_written_rows else {}
    return StyleSources(judge_rows(run, protocol.labels, rivals), requests)


def _learned_from(candidates: Sequence[Candidate]) -> dict[str, str]:
    refined = next((candidate.styles for candidate in candidates if candidate.name == REFINED.name), {})
    return {
        label: style.refining.sources for label, style in refined.items() if style.refining and style.refining.improved
    }


def _store_recommendations(run: Run, candidates: Sequence[Candidate], comparison: Comparison) -> None:
    """Write each chosen strength into its vector's file. Files from outside the run stay as they are."""
    by_name = {candidate.name: candidate for candidate in candidates if candidate.is_from_this_run}
    stored_contrasts = read_styles(run.path, CONTRAST).get(CONTRAST, {})
    for best in comparison.best:
        if best.method not in by_name:
            continue
        style = by_name[best.method].styles[best.label]
        path = style_path(run.path, best.method, best.label)
        if best.method == CONTRAST:
            earlier = stored_contrasts.get(best.label)
            is_replaceable = earlier and "text" in earlier.extra and earlier.run in (None, style.run)
            if not is_replaceable:
                make_room(path, "is not what this run wrote there")
        elif not path.exists() or not is_same(StyleVector.load(path), style):
            continue  # `aggregate` may have replaced the vector during the comparison

        scores = None
        if best.within_budget:
            scores = _held_out_scores(comparison, best.same_as or best.method, best.label)
        recommended = replace(
            style,
            model=run.manifest.model,
            recommended_strength=best.strength if best.is_usable else None,
            strength_from=None,
            answer_only=best.within_budget and comparison.protocol.answer_only,
            usable=best.is_usable,
            scores=scores,
        )
        save_with_private_facts(run.path, recommended, path)


def _held_out_scores(comparison: Comparison, method: str, label: str) -> HeldOutScores:
    kind = comparison.protocol.kinds[0]
    rows = {row.method: row for row in comparison.results if (row.label, row.kind) == (label, kind)}
    steered = rows[method]
    return HeldOutScores(
        judge=shared_name(comparison.judges[0].name.removeprefix(CHAT)),
        prompts=steered.answers,
        good=steered.good,
        good_asked=rows[PROMPTED].good if PROMPTED in rows else None,
        good_unsteered=rows[UNSTEERED].good,
        facts_kept=steered.facts_kept,
    )
