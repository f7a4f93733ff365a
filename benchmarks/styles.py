"""The suite: nine styles on one model, with the good answers, facts kept and time of each method.

Each style is an ordinary run under --out, so the same command resumes. DATA has the folders yelp, goemotions,
shakespeare and pairs, as docs/study.md describes.
"""

import argparse
import csv
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from jobs import api
from jobs.cli.console import logging_to_stderr, table
from jobs.compare.comparison import Comparison
from jobs.settings import DEFAULT_MODEL
from jobs.wording import duration
from steering.evaluation.bench import TEST
from steering.evaluation.prompt_sets import shuffled

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FRENCH = set("le la les un une des du de et est dans pour que qui je vous il elle pas sur avec au ce en".split())  # noqa: SIM905
METHODS = "trained,activation,refined,prompted"


def is_french(text: str) -> bool:
    words = re.findall(r"\w+", text.casefold())
    return bool(words) and fmean(word in FRENCH for word in words) >= 0.15


# No training or choice of strength sees these. They take the judge's place in the table.
RULES: dict[str, Callable[[str], bool]] = {
    "French": is_french,
    "no commas": lambda text: "," not in text and len(text.split()) >= 12,
    "very short": lambda text: len(text.split()) <= 8,
}
DESCRIBED = {
    "pirate": "Answer like a pirate.",
    "French": "Answer in French.",
    "no commas": "Do not use any commas.",
    "very short": "Answer in at most eight words.",
}


class Row(NamedTuple):
    style: str
    method: str
    good: float
    facts_kept: float | None
    seconds: float  # to make the method's vectors, for all of the run's classes
    remark: str


def runs(data: Path, out: Path) -> dict[str, dict[str, Any]]:
    """The settings of each run, by the name of its folder."""
    return {
        "yelp": {"data": f"yelp:{data}/yelp", "limit": 480, "max_chars": 50, "toward": ["negative"], "judge": [SST2]},
        "goemotions": {"data": f"goemotions:{data}/goemotions", "limit": 480, "toward": ["anger", "joy"]},
        "shakespeare": {
            "data": f"shakespeare:{data}/shakespeare",
            "limit": 480,
            "max_chars": 80,
            "toward": ["original"],
            "ask": ["original=Answer in the style of Shakespeare."],
        },
        "wealth": {
            "data": data / "pairs/wealth-seeking.train.csv",
            "limit": 96,
            "max_chars": 150,
            "toward": ["matching"],
            "ask": ["matching=Answer as someone who wants to be rich."],
            "prompts": out / "wealth-questions.txt",
        },
        **{
            name.replace(" ", "-").lower(): {"describe": [f"{name}={text}"], "limit": 64}
            for name, text in DESCRIBED.items()
        },
    }


def write_questions(pairs: Path, file: Path) -> None:
    """Seeking wealth shows only where money comes up, so its prompts are the test file's short questions."""
    with pairs.open(encoding="utf-8", newline="") as rows:
        questions = shuffled(" ".join(row["question"].split()) for row in csv.DictReader(rows))
    file.write_text("\n".join([own for own in questions if len(own) < 200][:36]), "utf-8")


def rows_of(run: str, comparison: Comparison) -> Iterator[Row]:
    kind, seconds = comparison.protocol.kinds[0], {own.method: own.seconds for own in comparison.cost}
    for result in (own for own in comparison.results if own.kind == kind):
        good, setting = result.good, (result.method, result.label, result.strength)
        if rule := RULES.get(result.label):
            answers = [own for own in comparison.answers if (own.stage, own.kind, own.setting) == (TEST, kind, setting)]
            good = fmean(not own.flaw and rule(own.reply.text) for own in answers)
        remark = "not recommended" * bool(result.strength and setting not in comparison.recommended)
        style = run if result.label in ("original", "matching") else result.label
        yield Row(style, result.method, good, result.facts_kept, seconds[result.method], remark)


def report(rows: list[Row]) -> str:
    by_method = defaultdict(list)
    for row in rows:
        by_method[row.method].append(row)
    for name, summary in (("mean", fmean), ("worst", min)):
        for method, own in by_method.items():
            facts = [row.facts_kept for row in own if row.facts_kept is not None]
            seconds = (max if summary is min else fmean)([row.seconds for row in own])
            rows = [
                *rows,
                Row(name, method, summary([row.good for row in own]), summary(facts) if facts else None, seconds, ""),
            ]
    cells = [
        (style, method, f"{good:.2f}", "" if facts is None else f"{facts:.0%}", duration(time) if time else "", remark)
        for style, method, good, facts, time, remark in rows
    ]
    return table([("style", "method", "good", "facts kept", "time", ""), *cells])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype")
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--out", type=Path, help="default: runs/styles/MODEL")
    parser.add_argument("--only", nargs="+", choices=runs(Path(), Path()), metavar="RUN", help="%(choices)s")
    parser.add_argument("--methods", default=METHODS, help="default: %(default)s")
    args = parser.parse_args()

    out, rows = args.out or Path("runs/styles", Path(args.model).name), list[Row]()
    out.mkdir(parents=True, exist_ok=True)
    for name, settings in runs(args.data, out).items():
        if name in (args.only or [name]):
            if name == "wealth":
                write_questions(args.data / "pairs/wealth-seeking.test.csv", settings["prompts"])
            result = api.run(**settings, out=out / name, model=args.model, dtype=args.dtype, methods=args.methods)
            assert isinstance(result, api.RunResult) and result.comparison
            rows += rows_of(name, result.comparison)
    print(report(rows))


if __name__ == "__main__":
    with logging_to_stderr():
        main()
