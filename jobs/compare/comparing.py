"""A run's comparison from start to end."""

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
from jobs.compare.comparison import Comparison, Protocol
from jobs.compare.contest import Contest, StyleSources, write_results
from jobs.compare.diagnostics import losses, probe_run, strongest_influences, written_samples
from jobs.compare.held_out import JudgeRows, judge_rows
from jobs.compare.notes import NO_PAIRS, notes_on_run
from jobs.compare.pairs import held_out_pairs, pair_shifts
from jobs.compare.protocol import by_label, check_files, checked_protocol
from jobs.run import history
from jobs.run.folder import COMPARING, Run, known_classes
from jobs.run.methods import REFINED
from jobs.run.model import load_run_model
from jobs.run.private_facts import save_with_private_facts
from jobs.run.status import tally
from jobs.run.styles import make_room, read_styles, remember_model, style_path
from jobs.settings import CompareSettings, ComparisonSettings, JobSettings, Stage
from steering.errors import InputError
from steering.evaluation.baselines import CONTRAST, PROMPTED, UNSTEERED
from steering.evaluation.chat_judge import CHAT
from steering.evaluation.geometry import is_same
from steering.model.language_model import LanguageModel
from steering.model.names import shared_name
from steering.style import Scores, StyleVector


def compare_run(
    run: Run,
    settings: ComparisonSettings,
    command: JobSettings | CompareSettings,
    loaded: Callable[[], LanguageModel] | None = None,
) -> Comparison:
    """`command` is what the user gave. `loaded` gives the run's model, where the caller may hold it already."""
    check_files(settings)
    manifest = run.manifest
    protocol = checked_protocol(run, settings)
    candidates = _stored(run, settings, protocol)
    pairs = held_out_pairs(run, protocol.labels, settings.pairs)
    lm = loaded() if loaded else load_run_model(settings, manifest)
    cache = ComparisonCache.of_run(run)
    cache.save()  # a folder that cannot be written fails here, before the long work
    candidates += _added(run, settings, protocol, lm)
    if not any(candidate.styles for candidate in candidates):
        raise InputError(
            f"{run.path} has no style vector to compare. Check --methods, or train with a higher --max-loss."
        )
    contest = Contest(lm, candidates, protocol, settings, cache)

    history.note(run, command, lm.device)
    (run.path / COMPARING).touch()
    comparison, bench = contest.hold(_style_sources(run, protocol, candidates), manifest.revision)
    shifts = pair_shifts(run, pairs, comparison, bench, cache, is_fixed=bool(settings.strengths))
    probing = probe_run(run, candidates, protocol.labels, lm, cache)
    notes = [*notes_on_run(run), *comparison.notes, *probing.notes]
    if not shifts and (settings.pairs or run.has("pair")) and not manifest.descriptions:
        notes.append(NO_PAIRS)
    comparison = replace(
        comparison,
        model=manifest.model,
        layers=manifest.layers,
        recipe=manifest.recipe,
        notes=notes,
        learned_from=_learned_from(candidates),
        pairs=shifts,
        probe=probing.probe,
        roc=probing.roc,
        written=written_samples(run),
        influences=strongest_influences(run, protocol.toward, cache),
        losses=losses(run),
    )

    cache.save()
    _store_recommendations(run, candidates, comparison)
    write_results(run.path, comparison, run)
    remember_model(run)
    (run.path / COMPARING).unlink(missing_ok=True)
    return comparison


def _stored(run: Run, settings: ComparisonSettings, protocol: Protocol) -> list[Candidate]:
    """Return the vectors of this run and of those of --against."""
    candidates = stored_candidates(run, other_runs(run, settings.against, protocol.labels), protocol.toward)
    has_vectors = any(candidate.styles for candidate in candidates if candidate.is_own)
    if not has_vectors and not tally(run, Stage.TRAINING).complete:
        raise InputError(
            f"{run.path} is unfinished and has no style vectors yet. Resume it, or make them from what it has with "
            "`stylevec aggregate`."
        )
    return [candidate for candidate in candidates if not candidate.is_own or settings.compares(candidate.name)]


def _added(run: Run, settings: ComparisonSettings, protocol: Protocol, lm: LanguageModel) -> list[Candidate]:
    """Return the vectors that need the model: those of --vector, which it measures, and the contrast."""
    given = by_label("--vector", settings.vector, known_classes(run), protocol.toward)
    by_method = other_vectors(given, model_of(run), settings)
    candidates = [file_candidate(name, files, lm) for name, files in by_method.items()]
    if protocol.contrast and settings.compares(CONTRAST):
        candidates.append(contrast_candidate(run, lm, protocol.contrast, protocol.toward))
    return candidates


def _style_sources(run: Run, protocol: Protocol, candidates: Sequence[Candidate]) -> StyleSources:
    """The rows of a described run are the model's own, and fresh whole answers show the same styles better."""
    if descriptions := run.manifest.descriptions:
        return StyleSources(JudgeRows({}), {label: descriptions.get(label, "") for label in protocol.labels})
    rivals = [candidate.run for candidate in candidates if candidate.run and not candidate.is_own]
    return StyleSources(judge_rows(run, protocol.labels, rivals), {})


def _learned_from(candidates: Sequence[Candidate]) -> dict[str, str]:
    refined = next((candidate.styles for candidate in candidates if candidate.name == REFINED.name), {})
    return {
        label: style.refining.sources for label, style in refined.items() if style.refining and style.refining.improved
    }


def _store_recommendations(run: Run, candidates: Sequence[Candidate], comparison: Comparison) -> None:
    """Write each chosen strength into its vector's file. Files from outside the run stay as they are."""
    by_name = {candidate.name: candidate for candidate in candidates if candidate.is_own}
    contrasts = read_styles(run.path, CONTRAST).get(CONTRAST, {})
    for row in comparison.best:
        if candidate := by_name.get(row.method):
            style, path = candidate.styles[row.label], style_path(run.path, row.method, row.label)
            earlier = contrasts.get(row.label)
            if row.method == CONTRAST and not (
                earlier and "text" in earlier.extra and earlier.run in (None, style.run)
            ):
                make_room(path, "is not what this run wrote there")
            # The file is read again, since `aggregate` may have replaced the vector meanwhile.
            if row.method == CONTRAST or (path.exists() and is_same(StyleVector.load(path), style)):
                recommended = replace(
                    style,
                    recommended_strength=row.strength if row.is_usable else None,
                    strength_from=None,
                    answer_only=row.within_budget and comparison.protocol.answer_only,
                    usable=row.is_usable,
                    scores=_scores(comparison, row.same_as or row.method, row.label) if row.within_budget else None,
                )
                save_with_private_facts(run.path, recommended, path)


def _scores(comparison: Comparison, method: str, label: str) -> Scores:
    kind = comparison.protocol.kinds[0]
    rows = {row.method: row for row in comparison.results if (row.label, row.kind) == (label, kind)}
    own = rows[method]
    return Scores(
        judge=shared_name(comparison.judges[0].name.removeprefix(CHAT)),
        prompts=own.answers,
        good=own.good,
        good_asked=rows[PROMPTED].good if PROMPTED in rows else None,
        good_unsteered=rows[UNSTEERED].good,
        facts_kept=own.facts_kept,
    )
