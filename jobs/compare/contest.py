"""The steering half of a comparison: every vector and baseline swept, tested, and given its strength."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jobs.compare.candidates import Candidate
from jobs.compare.judging import load_judges
from jobs.compare.protocol import Protocol
from jobs.compare.results import Row, score_rows, verdict
from jobs.run.folder import Run
from steering.evaluation.answering import Answerer
from steering.evaluation.baselines import RANDOM
from steering.evaluation.bench import Arm, Bench
from steering.evaluation.encoders import load_embedder
from steering.evaluation.geometry import is_same
from steering.evaluation.scores import Answer, Setting
from steering.evaluation.sweep import sweep, try_out
from steering.style import StyleVector, as_metadata


def contest(
    run: Run, methods: Sequence[Candidate], answerer: Answerer, protocol: Protocol, args: Namespace
) -> tuple[dict[str, Any], list[Answer]]:
    """Its part of compare.json, and all the answers."""
    embed = load_embedder(args.embedding_model, answerer.lm.device)
    judges, accuracies = load_judges(run, protocol, args, embed, answerer.lm.device)
    styles, firsts = _distinct(methods)
    bench = Bench(answerer, protocol.prompts, judges, embed, styles, protocol.requests)
    swept, choices = sweep(bench, args.strengths)
    tested = try_out(bench, choices)

    best = []
    for method in methods:
        for label in method.styles:
            first = firsts[method.name, label]
            choice, path = choices[first, label], method.path(label)
            best.append(
                {
                    "method": method.name,
                    "label": label,
                    "strength": choice.strength,
                    "residual_share": bench.share(Setting(first, label, choice.strength)),
                    "within_budget": choice.within_budget,
                    "same_as": None if first == method.name else first,
                    "file": path.relative_to(run.path).as_posix() if method.run is run else str(path.resolve()),
                }
            )
    results = score_rows(bench, tested)
    deciding = [row for row in results if row["kind"] == protocol.prompts[0].kind]
    own = [method.name for method in methods if method.run is run]
    verdicts = [verdict(label, deciding, best, own) for label in protocol.labels]
    findings = {"verdicts": verdicts, "best": best, "results": results, "sweep": score_rows(bench, swept)}
    return {**findings, "judges": accuracies}, swept + tested


def recommend(run: Run, methods: Sequence[Candidate], best: Sequence[Row]) -> None:
    """Write each strength into its style vector's file, for `generate`. Other runs are left as they are."""
    own = {method.name: method for method in methods if method.run is run}
    for row in best:
        if method := own.get(row["method"]):
            style, path = method.styles[row["label"]], method.path(row["label"])
            # The file is read again, since `aggregate` may have replaced the vector meanwhile.
            if not method.parts or (path.exists() and is_same(StyleVector.load(path), style)):
                replace(style, metadata={**style.metadata, **as_metadata(strength=row["strength"])}).save(path)


def _distinct(methods: Sequence[Candidate]) -> tuple[dict[Arm, StyleVector], dict[Arm, str]]:
    """The vectors to sweep, and for every vector the first method that has it."""
    styles: dict[Arm, StyleVector] = {}
    firsts, sizes = {}, dict[Arm, StyleVector]()
    for method in methods:
        for label, style in method.styles.items():
            same = (name for (name, own), other in styles.items() if own == label and is_same(other, style))
            firsts[method.name, label] = first = next(same, method.name)
            styles.setdefault((first, label), style)
            sizes.setdefault((RANDOM, label), style)
    return styles | sizes, firsts
