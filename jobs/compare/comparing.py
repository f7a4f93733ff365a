"""A run's comparison from start to end."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from jobs.compare.cache import ComparisonCache
from jobs.compare.candidates import (
    Candidate,
    contrast_candidate,
    file_candidate,
    other_runs,
    other_vectors,
    stored_candidates,
)
from jobs.compare.comparison import Comparison, Protocol, write_answers, write_facts, write_json
from jobs.compare.diagnostics import costs, geometry, losses, probe_run, strongest_influences, written_samples
from jobs.compare.judges import judge_rows, load_judges
from jobs.compare.notes import NO_PAIRS, notes_on
from jobs.compare.pairs import held_out_pairs, pair_shifts
from jobs.compare.protocol import by_label, check_files, checked_protocol
from jobs.compare.report import write_report
from jobs.run import history
from jobs.run.folder import COMPARING, Run
from jobs.run.methods import REFINED
from jobs.run.model import load_run_model
from jobs.run.private_facts import save_with_private_facts
from jobs.run.status import tally
from jobs.run.styles import make_room, read_styles, remember_model, style_path
from jobs.settings import ComparisonSettings, JobSettings, Stage, StatusSettings
from steering.errors import InputError
from steering.evaluation.answering import Answerer
from steering.evaluation.baselines import CONTRAST, PROMPTED, RANDOM, UNSTEERED
from steering.evaluation.bench import Bench
from steering.evaluation.chat_judge import CHAT
from steering.evaluation.encoders import load_embedder
from steering.evaluation.evaluate import evaluate
from steering.evaluation.geometry import is_same
from steering.model.continuation import STILL_REASONING
from steering.model.language_model import LanguageModel
from steering.model.names import shared_name
from steering.style import Scores, StyleVector

log = logging.getLogger(__name__)


def compare_run(
    run: Run,
    settings: ComparisonSettings,
    command: JobSettings | StatusSettings,
    loaded: Callable[[], LanguageModel] | None = None,
) -> Comparison:
    """`command` is what the user gave. `loaded` gives the run's model, where the caller may hold it already."""
    check_files(settings)
    manifest, protocol = run.manifest, checked_protocol(run, settings)
    candidates = stored_candidates(run, other_runs(run, settings.against, protocol.labels), protocol.toward)
    if not any(own.styles for own in candidates if own.is_own) and not tally(run, Stage.TRAINING).complete:
        raise InputError(
            f"{run.path} is unfinished and has no style vectors yet. Resume it, or make them from what it has with "
            "`stylevec aggregate`."
        )
    candidates = [own for own in candidates if not own.is_own or settings.compares(own.name)]
    pairs = held_out_pairs(run, protocol.labels, settings.pairs)
    lm = loaded() if loaded else load_run_model(settings, manifest)
    cache = ComparisonCache(run)
    cache.save()  # a folder that cannot be written fails here, before the long work
    files = other_vectors(run, by_label("--vector", settings.vector, run, protocol.toward), settings)
    candidates += [file_candidate(name, own, run, lm) for name, own in files.items()]
    answerer = answerer_for(lm, run, candidates, settings, protocol, cache)
    if protocol.contrast and settings.compares(CONTRAST):
        candidates.append(contrast_candidate(run, lm, protocol.contrast, protocol.toward))
    if not any(own.styles for own in candidates):
        raise InputError(
            f"{run.path} has no style vector to compare. Check --methods, or train with a higher --max-loss."
        )

    history.note(run, command, lm.device)
    (run.path / COMPARING).touch()
    names = [candidate.name for candidate in candidates]
    log.info("Comparing %s on %s (%s)", ", ".join(names), lm.device, manifest.dtype)
    embed, rows = load_embedder(settings.embedding_model, lm.device), judge_rows(run, protocol.labels)
    judges, accuracies = load_judges(rows, protocol, settings, embed, answerer)
    requests = {label: protocol.ask[label] for label in protocol.toward}
    is_weak = accuracies[0].is_weak(len(protocol.labels))
    bench = Bench(answerer, protocol.prompts, protocol.facts, judges, embed, rows.texts, requests, {}, is_weak)
    entries = [candidate.entry() for candidate in candidates]
    baselines = [name for name in (PROMPTED, RANDOM) if settings.compares(name)]
    evaluation = evaluate(entries, bench, protocol.strengths or (), protocol.shares or (), baselines)
    shifts = pair_shifts(run, pairs, candidates, evaluation, bench, cache, is_fixed=bool(settings.strengths))
    probing = probe_run(run, candidates, protocol.labels, lm, cache)
    comparison = Comparison(
        **vars(evaluation),
        **{name: getattr(manifest, name) for name in ("model", "revision", "dtype", "layers", "recipe")},
        labels=protocol.toward,
        methods=[
            *names,
            *(name for name in baselines if any(row.method == name for row in evaluation.results)),
            UNSTEERED,
        ],
        written=written_samples(run),
        influences=strongest_influences(run, protocol.toward, cache),
        protocol=protocol,
        judges=accuracies,
        learned_from={
            label: style.refining.sources
            for own in candidates
            for label, style in own.styles.items()
            if own.name == REFINED.name and style.refining and style.refining.improved
        },
        pairs=shifts,
        probe=probing.probe,
        roc=probing.roc,
        notes=notes_on(run, candidates, protocol, accuracies, evaluation)
        + probing.notes
        + [NO_PAIRS] * (not shifts and bool(settings.pairs or run.has("pair")))
        + [STILL_REASONING] * answerer.ran_out,
        geometry=geometry(candidates, cache),
        losses=losses(run),
        cost=costs(candidates, [*evaluation.answers, *evaluation.fact_answers]),
    )

    cache.save()
    _store_recommendations(run, candidates, comparison)
    write_answers(run.path, comparison.answers)
    write_facts(run.path, comparison.fact_answers)
    write_json(run.path, comparison)
    write_report(run, comparison)
    remember_model(run)
    (run.path / COMPARING).unlink(missing_ok=True)
    for note in comparison.notes:
        log.warning("%s", note)
    return comparison


def answerer_for(
    lm: LanguageModel,
    run: Run,
    candidates: Sequence[Candidate],
    settings: ComparisonSettings,
    protocol: Protocol,
    cache: ComparisonCache,
) -> Answerer:
    """An answerer that steers every candidate's layers. It is checked to have room for every prompt."""
    styles = [style for own in candidates for style in own.styles.values()]
    layers = sorted({*run.manifest.layers, *(layer for style in styles for layer in style.layers)})
    asking = (settings.prompt_template, settings.system, settings.max_new_tokens)
    answerer = Answerer(lm, layers, *asking, cache.store, settings.answer_only, settings.thinking)
    prompts = [prompt for own in protocol.prompts for prompt in own.sweep + own.test]
    questions = [fact.question for fact in protocol.facts.sweep + protocol.facts.test]
    answerer.require_room(prompts + questions, protocol.ask.values())
    return answerer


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
