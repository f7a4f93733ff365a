"""A comparison from start to end."""

import logging
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from jobs.cli.comparison_summary import summary
from jobs.compare.cache import ComparisonCache
from jobs.compare.candidates import Candidate, contrast_method, stored_methods
from jobs.compare.contest import contest, recommend
from jobs.compare.costs import answering_cost, losses, making_cost
from jobs.compare.geometry import geometry
from jobs.compare.notes import notes_on
from jobs.compare.probing import probe_run
from jobs.compare.protocol import Protocol, check_flags
from jobs.models import load_model
from jobs.report.files import write_answers, write_json
from jobs.report.html import write_report
from jobs.run.folder import Run
from jobs.run.tally import training_tally
from steering.errors import InputError
from steering.evaluation.answering import Answerer
from steering.evaluation.baselines import CONTRAST, PROMPTED, RANDOM, UNSTEERED
from steering.evaluation.scores import BUDGET, Answer
from steering.model.language_model import LanguageModel

log = logging.getLogger(__name__)

FORMAT = 1


def compare(run: Run, args: Namespace, loaded: Callable[[], LanguageModel] | None = None) -> None:
    """`loaded` gives the run's model, where the caller may hold it already."""
    check_flags(args)
    manifest, protocol = run.manifest, Protocol.checked(run, args)
    methods = stored_methods(run, protocol)
    if not any(method.styles for method in methods if method.run is run) and not training_tally(run).complete:
        raise InputError(
            f"{run.path} is unfinished and has no style vectors yet. Resume it, or make them from what it has with "
            "`stylevec aggregate`."
        )
    cache = ComparisonCache(run.path)
    cache.save()  # a folder that cannot be written fails here, before the long work
    lm = loaded() if loaded else load_model(args, manifest.model, manifest.revision, manifest.dtype)
    layers = sorted({*manifest.layers, *(layer for method in methods for layer in method.run.manifest.layers)})
    answerer = Answerer(lm, layers, args.prompt_template, args.system, args.max_new_tokens, cache.replies, cache.save)
    prompts = [prompt for own in protocol.prompts for prompt in own.sweep + own.test]
    answerer.require_room(prompts, list(protocol.requests.values()))

    costs = {method.name: making_cost(method) for method in methods}
    began = time.monotonic()
    methods.append(contrast_method(run, lm, protocol.contrast))
    tokens = sum(map(len, lm.encode(list(protocol.contrast.values()))))
    costs[CONTRAST] = {"sentences": len(protocol.contrast), "tokens": tokens, "seconds": time.monotonic() - began}

    log.info("Comparing %s on %s (%s)", ", ".join(method.name for method in methods), lm.device, manifest.dtype)
    findings, answers = contest(run, methods, answerer, protocol, args)
    findings |= probe_run(run, methods, lm, cache)
    findings |= {"geometry": geometry(methods), "losses": losses(run), "cost": _cost_rows(costs, answers)}
    findings["notes"] = notes_on(run, methods, protocol, findings["judges"]) + findings["notes"]
    comparison = _heading(run, methods, protocol, args) | findings

    recommend(run, methods, comparison["best"])
    write_answers(run.path, answers)
    write_json(run.path, comparison)
    write_report(run.path, comparison, answers)
    for note in comparison["notes"]:
        log.warning("%s", note)
    print(summary(run.path, comparison), flush=True)


def _heading(run: Run, methods: Sequence[Candidate], protocol: Protocol, args: Namespace) -> dict[str, Any]:
    return {
        "format": FORMAT,
        **{name: getattr(run.manifest, name) for name in ("model", "revision", "dtype", "layers", "recipe")},
        "labels": protocol.labels,
        "methods": [*(method.name for method in methods), PROMPTED, RANDOM, UNSTEERED],
        "protocol": {
            "prompts": [asdict(prompts) for prompts in protocol.prompts],
            "budget": asdict(BUDGET),
            "contrast": protocol.contrast,
            "ask": protocol.requests,
            "judge_labels": protocol.judge_labels,
            **{name: getattr(args, name) for name in ("strengths", "max_new_tokens", "system", "prompt_template")},
            "embedding_model": args.embedding_model,
        },
    }


def _cost_rows(making: dict[str, dict[str, Any]], answers: Sequence[Answer]) -> list[dict[str, Any]]:
    free = {"sentences": 0, "tokens": 0, "seconds": 0.0}
    return [
        {"method": name, **cost, **answering_cost([answer for answer in answers if answer.setting.method == name])}
        for name, cost in (making | dict.fromkeys([PROMPTED, RANDOM, UNSTEERED], free)).items()
    ]
