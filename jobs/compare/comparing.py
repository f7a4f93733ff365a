"""A run's comparison from start to end."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from jobs.compare.cache import ComparisonCache
from jobs.compare.candidates import Candidate, contrast_candidate, stored_candidates
from jobs.compare.costs import costs, losses
from jobs.compare.geometry import geometry
from jobs.compare.judging import load_judges
from jobs.compare.notes import notes_on
from jobs.compare.probing import probe_run
from jobs.compare.protocol import check_files, checked_protocol, other_runs
from jobs.models import load_model
from jobs.report.comparison import Comparison
from jobs.report.files import write_answers, write_json
from jobs.report.html import write_report
from jobs.run.folder import Run
from jobs.run.same_model import require_present, require_same_numbers
from jobs.run.styles import style_path
from jobs.run.tally import tally
from jobs.settings import ComparisonSettings, Stage
from steering.errors import InputError
from steering.evaluation.answering import Answerer
from steering.evaluation.baselines import PROMPTED, RANDOM, UNSTEERED
from steering.evaluation.bench import Bench
from steering.evaluation.encoders import load_embedder
from steering.evaluation.evaluate import evaluate
from steering.evaluation.geometry import is_same
from steering.evaluation.results import Recommendation
from steering.model.language_model import LanguageModel
from steering.style import StyleVector, as_metadata

log = logging.getLogger(__name__)


def compare_run(
    run: Run, settings: ComparisonSettings, loaded: Callable[[], LanguageModel] | None = None
) -> Comparison:
    """`loaded` gives the run's model, where the caller may hold it already."""
    check_files(settings)
    manifest, protocol = run.manifest, checked_protocol(run, settings)
    candidates = stored_candidates(run, other_runs(run, settings.against, protocol.labels), protocol.labels)
    if not any(own.styles for own in candidates if own.run is run) and not tally(run, Stage.TRAINING).complete:
        raise InputError(
            f"{run.path} is unfinished and has no style vectors yet. Resume it, or make them from what it has with "
            "`stylevec aggregate`."
        )
    require_present(manifest)
    lm = loaded() if loaded else load_model(settings, manifest.model, manifest.revision, manifest.dtype)
    require_same_numbers(lm, manifest)
    cache = ComparisonCache(run)
    cache.save()  # a folder that cannot be written fails here, before the long work
    layers = sorted({*manifest.layers, *(layer for own in candidates for layer in own.run.manifest.layers)})
    asking = (settings.prompt_template, settings.system, settings.max_new_tokens)
    answerer = Answerer(lm, layers, *asking, cache.replies, cache.save)
    answerer.require_room(
        [prompt for own in protocol.prompts for prompt in own.sweep + own.test], protocol.ask.values()
    )
    candidates.append(contrast_candidate(run, lm, protocol.contrast))

    names = [candidate.name for candidate in candidates]
    log.info("Comparing %s on %s (%s)", ", ".join(names), lm.device, manifest.dtype)
    embed = load_embedder(settings.embedding_model, lm.device)
    judges, accuracies = load_judges(run, protocol, settings.judge, embed, lm.device)
    bench = Bench(answerer, protocol.prompts, judges, embed, protocol.ask)
    evaluation = evaluate([candidate.entry(run) for candidate in candidates], bench, settings.strengths)
    probing = probe_run(run, candidates, lm, cache)
    comparison = Comparison(
        **vars(evaluation),
        **{name: getattr(manifest, name) for name in ("model", "revision", "dtype", "layers", "recipe")},
        labels=protocol.labels,
        methods=[*names, PROMPTED, RANDOM, UNSTEERED],
        protocol=protocol,
        judges=accuracies,
        probe=probing.probe,
        roc=probing.roc,
        notes=notes_on(run, candidates, protocol, accuracies) + probing.notes,
        geometry=geometry(candidates, cache),
        losses=losses(run),
        cost=costs(candidates, evaluation.answers),
    )

    cache.save()
    _store_strengths(run, candidates, comparison.best)
    write_answers(run.path, comparison.answers)
    write_json(run.path, comparison)
    write_report(run.path, comparison)
    for note in comparison.notes:
        log.warning("%s", note)
    return comparison


def _store_strengths(run: Run, candidates: Sequence[Candidate], best: Sequence[Recommendation]) -> None:
    """Write each strength into its style vector's file, for `generate`. Other runs are left as they are."""
    by_name = {candidate.name: candidate for candidate in candidates if candidate.run is run}
    for row in best:
        if candidate := by_name.get(row.method):
            style, path = candidate.styles[row.label], style_path(run.path, row.method, row.label)
            # The file is read again, since `aggregate` may have replaced the vector meanwhile.
            if not candidate.method or (path.exists() and is_same(StyleVector.load(path), style)):
                replace(style, metadata={**style.metadata, **as_metadata(strength=row.strength)}).save(path)
