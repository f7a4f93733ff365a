"""The commands that work on a run. Each calls `jobs.api` and prints the result."""

import json
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from jobs import api
from jobs.cli.flags import add_flags
from jobs.cli.summaries import comparison_summary, counts_text, print_summary, refining_summary, stages_text
from jobs.settings import StatusSettings
from jobs.wording import printable
from jobs.work.signals import exiting_on_signal


@exiting_on_signal()
def train(args: Namespace) -> None:
    """Train a vector for each sentence, filter them, and aggregate them into style vectors.

    The same command resumes a run. On an existing run, a flag that is left out takes the run's value.
    """
    _report(api.train(**args.given))


@exiting_on_signal()
def activations(args: Namespace) -> None:
    """Average the model's activations into style vectors.

    With no DATA, it records an existing run's own sentences. The same command resumes.
    """
    _report(api.activations(**args.given))


def aggregate(args: Namespace) -> None:
    """Filter and aggregate a run's stored vectors again, with no model."""
    _report(api.aggregate(**args.given))


@exiting_on_signal()
def refine(args: Namespace) -> None:
    """Fit a vector on every layer to whole answers in each style.

    `refine RUN` does so for a run's classes. With --out RUN it makes the run, from --describe or from DATA, and trains
    sentence vectors only for a corpus with no prompts. It writes RUN/styles/refined/LABEL.safetensors, to be used at
    strength 1. The same command resumes.
    """
    result = api.refine(**args.given)
    if result.is_last and not _has_a_parent():
        print(refining_summary(result.path))


@exiting_on_signal()
def compare(args: Namespace) -> None:
    """Compare a run's style vectors, recommend a strength for each, and write a report.

    With no run, it checks each --vector. The same command resumes, and earlier answers are used again.
    """
    comparison = api.compare(**args.given)
    folder = Path(args.given.get("run") or args.given["out"]).expanduser()
    if comparison and not _has_a_parent():
        print(comparison_summary(folder, comparison))


@exiting_on_signal()
def run(args: Namespace) -> None:
    """Train, record activations, refine and compare: from labelled sentences to a report.

    The same command resumes. On an existing run, a flag that is left out takes the run's value.
    """
    _report(api.run(**args.given))


def add_status_flags(parser: ArgumentParser) -> None:
    add_flags(parser, StatusSettings)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="print one JSON object")
    add("--saved-steps", action="store_true", help="print only a count that any saved work changes")


def status(args: Namespace) -> None:
    """Show how far a run has come: its stages, counts by class, and the time left."""
    run_status = api.status(**args.given)
    if args.json:
        print(json.dumps(asdict(run_status), indent=2))
    elif args.saved_steps:
        print(run_status.saved_steps)
    else:
        layers = ",".join(map(str, run_status.layers))
        print(f"{run_status.model}, layers {layers}, {run_status.recipe} recipe\n")
        print(stages_text(run_status.stages))
        counts = counts_text(run_status)
        if counts:
            print(f"\n{counts}")


def add_results_flags(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="a grid's --out, or any folder with runs in it")
    parser.add_argument("--out", metavar="DIR", help="write a study there: means over seeds, a LaTeX table and figures")


def results(args: Namespace) -> None:
    """Write CSV for a folder of runs, or with --out a study for a paper.

    The CSV has a row for each run, method and class, and a column for each setting that differs among the runs.
    """
    from jobs.study.results import as_text

    if args.out is not None:
        study = api.results(args.folder, out=args.out)
        left_out = (f"Left out {name}: {reason}" for name, reason in study.left_out.items())
        lines = [*study.verdicts, *left_out, f"Study: {study.path / 'study.html'}"]
        print("\n".join(map(printable, lines)))
        return
    table = api.results(args.folder)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # in every locale
    sys.stdout.write(as_text(table, line_end="\n"))


def _report(result: api.RunResult | list[api.RunResult]) -> None:
    if not _has_a_parent():
        print_summary(result)


def _has_a_parent() -> bool:
    """Return whether another stylevec process started this worker. If so, that process prints the result."""
    from jobs.work.workers import Worker

    return Worker.from_environment().is_ours
