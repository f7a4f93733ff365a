"""The suite: fifteen styles on one model, with each method's good answers in real use and the skills that it keeps.

Each style is an ordinary run under --out, and every answer is kept there, so the same command resumes. DATA has the
folders that docs/study.md describes.
"""

import argparse
import json
from collections import ChainMap, defaultdict
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch

import steering
from benchmarks import suite
from benchmarks.real_use import ANSWER_TOKENS, KINDS, TASK, Examiner, MethodOutcome, SteeringMethod, probes_for
from benchmarks.repeng_peer import Side, repeng_vectors
from benchmarks.suite import Style
from jobs import api
from jobs.cli.console import logging_to_stderr, table
from jobs.compare.held_out import judge_rows
from jobs.corpus.chats import messages_of
from jobs.run.folder import Run, known_classes
from jobs.run.styles import refined_styles
from jobs.settings import DEFAULT_MODEL
from steering.evaluation import EMBEDDING_MODEL
from steering.evaluation.answering import Answerer, Store
from steering.evaluation.encoders import Encoder, load_embedder
from steering.evaluation.evaluator import ANY_PROMPT
from steering.evaluation.judges import FITTED, Judge, fitted_judges, pretrained_judge
from steering.files import atomic_write
from steering.model.language_model import LanguageModel
from steering.model.prompts import with_request
from steering.progress import duration
from steering.style import StyleVector

UNSTEERED = "unsteered"
PROMPTED = "prompted"
REPENG = "repeng"
REFINED = "refined"
METHODS = (UNSTEERED, PROMPTED, REPENG, REFINED)


class StyleResult(NamedTuple):
    style: str
    method: str
    good: dict[str, float]  # the share of good answers, by kind of probe
    remark: str = ""


def refined_run(style: Style, args: argparse.Namespace) -> Run:
    """Make the style's run and refine its vector, as a user would."""
    out = args.out / style.run
    make = api.train if style.is_corpus else api.activations
    # The suite has prompts of its own, and its corpora have rows to spare.
    make(**style.settings, hold_out=0, out=out, model=args.model, dtype=args.dtype)
    if REFINED in args.methods:
        api.refine(
            out,
            label=[style.label],
            from_=None if style.is_corpus else "activation",
            ask={style.label: style.request} if style.is_corpus else None,
            teacher=args.teacher,
            embedding_model=args.embedding_model,
        )
    return Run.open(out)


def store_for(style: Style, out: Path) -> Store:
    """Return a store that reads what every style has saved and writes one file, so that processes may share `out`."""
    path = out / f"{style.name}.cache.json"
    saved = {file: json.loads(file.read_bytes()) for file in out.glob("*.cache.json")}
    written = saved.pop(path, {"replies": {}, "scores": {}})

    def save() -> None:
        with atomic_write(path) as file:
            file.write(json.dumps(written).encode())

    replies = ChainMap(written["replies"], *(other["replies"] for other in saved.values()))
    scores = ChainMap(written["scores"], *(other["scores"] for other in saved.values()))
    return Store(replies, scores, save)


def judges_for(style: Style, texts: dict[str, list[str]], embed: Encoder, device: torch.device) -> list[Judge]:
    if style.rule:
        return []
    if style.judge not in FITTED:
        return [pretrained_judge(style.judge, list(texts), {}, device)]
    examples = []
    for label, class_texts in texts.items():
        examples += [(text, label) for text in class_texts]
    return list(fitted_judges([style.judge], embed, examples).values())


def contrasting_pairs(style: Style, run: Run) -> list[tuple[Side, Side]]:
    """Return the run's rows in the style, each with another class's row, for the same prompt where there is one."""
    rows = run.used_rows.to_pylist()
    styled = [row for row in rows if row["label"] == style.label]
    others = [row for row in rows if row["label"] != style.label]
    other_by_prompt = {row["prompt"]: row for row in others if row.get("prompt")}
    pairs: list[tuple[Side, Side]] = []
    for row, any_other in zip(styled, others, strict=False):
        prompt = messages_of(row.get("prompt") or ANY_PROMPT)
        other = other_by_prompt.get(row.get("prompt"), any_other)
        asked = with_request(prompt, style.request) if run.manifest.descriptions else prompt
        pairs.append(((asked, row["text"]), (prompt, other["text"])))
    return pairs


def best_of_repeng(style: Style, run: Run, lm: LanguageModel, examiner: Examiner) -> list[MethodOutcome]:
    """Return repeng's outcomes at its best strength. That is chosen on the tasks it is scored on, which favours it."""
    tasks = [probe for probe in probes_for(style) if probe.kind == TASK]
    vectors = repeng_vectors(lm, contrasting_pairs(style, run))
    methods = [SteeringMethod(REPENG, vector) for vector in vectors.values()]
    outcomes = examiner.outcomes(list(product(methods, tasks)))
    by_strength = [outcomes[start : start + len(tasks)] for start in range(0, len(outcomes), len(tasks))]
    return max(by_strength, key=lambda tried: sum(not outcome.failure for outcome in tried))


def measure_style(style: Style, args: argparse.Namespace) -> list[StyleResult]:
    run = refined_run(style, args)
    lm = steering.load(args.model, dtype=run.manifest.dtype)
    embed = load_embedder(args.embedding_model, lm.device)
    texts = judge_rows(run, list(known_classes(run).values())).texts
    answerer = Answerer(lm, range(lm.depth), None, None, ANSWER_TOKENS, store_for(style, args.out))
    no_vector = torch.zeros(lm.depth, lm.width)
    unsteered = SteeringMethod(UNSTEERED, no_vector)
    judges = judges_for(style, texts, embed, lm.device)
    examiner = Examiner(answerer, style, unsteered, judges, embed, texts)

    methods = [unsteered, SteeringMethod(PROMPTED, no_vector, style.request)]
    remarks = {}
    if REFINED in args.methods:
        refined = refined_styles(run)[style.label]
        remarks[REFINED] = _remark(refined)
        vector = no_vector
        if refined.refining and refined.refining.improved:
            vector = no_vector.index_put((torch.tensor(refined.layers),), refined.vector)
        methods.append(SteeringMethod(REFINED, vector))
    chosen = [method for method in methods if method.name in args.methods]
    outcomes = examiner.outcomes(list(product(chosen, probes_for(style))))
    if REPENG in args.methods:
        outcomes += best_of_repeng(style, run, lm, examiner)

    lines = [json.dumps(outcome._asdict(), ensure_ascii=False) for outcome in outcomes]
    (args.out / f"{style.name}.answers.jsonl").write_text("\n".join(lines) + "\n", "utf-8")
    return [StyleResult(style.name, name, _shares(outcomes, name), remarks.get(name, "")) for name in args.methods]


def report(rows: Sequence[StyleResult]) -> str:
    by_method = defaultdict(list)
    for row in rows:
        by_method[row.method].append(row.good)
    means = [StyleResult("mean", method, _means(shares)) for method, shares in by_method.items()]
    return table([("style", "method", *KINDS, ""), *map(_cells, [*rows, *means])])


def _means(shares: Sequence[dict[str, float]]) -> dict[str, float]:
    return {kind: fmean(good[kind] for good in shares) for kind in shares[0]}


def _cells(row: StyleResult) -> tuple[str, ...]:
    figures = [f"{row.good[kind]:.2f}" if kind in row.good else "" for kind in KINDS]
    return (row.style, row.method, *figures, row.remark)


def _shares(outcomes: Sequence[MethodOutcome], method: str) -> dict[str, float]:
    by_kind = defaultdict(list)
    for outcome in outcomes:
        if outcome.method == method:
            by_kind[outcome.kind].append(not outcome.failure)
    return {kind: fmean(are_good) for kind, are_good in by_kind.items()}


def _remark(refined: StyleVector) -> str:
    assert refined.refining
    time = f"made in {duration(refined.refining.seconds)}"
    return time if refined.refining.improved else f"{time}; not recommended, and so scored as no vector"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype")
    parser.add_argument("--embedding-model", default=EMBEDDING_MODEL)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--out", type=Path, help="default: runs/styles/MODEL")
    parser.add_argument("--only", nargs="+", metavar="STYLE", help="default: all")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS), help="default: all")
    parser.add_argument("--teacher", help="as for `stylevec refine`")
    args = parser.parse_args()
    args.out = args.out or Path("runs/styles", Path(args.model).name)

    styles = {style.name: style for style in suite.styles(args.data)}
    unknown = set(args.only or ()) - styles.keys()
    if unknown:
        parser.error(f"there is no style {min(unknown)!r}. Choose from: {', '.join(styles)}")
    if REPENG in args.methods and find_spec("repeng") is None:
        parser.error("repeng is missing. Run `pip install --no-deps repeng`, or leave it out of --methods")
    results = []
    for name in args.only or styles:
        results += measure_style(styles[name], args)
    print(report(results))


if __name__ == "__main__":
    with logging_to_stderr():
        main()
