"""Show how far a run has come: counts by class, rate and time left."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jobs.run.tally import Tally


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder, finished or not")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: Namespace) -> None:
    from jobs.cli.summary import counts_text, warn_of_skipped
    from jobs.run.folder import Run
    from jobs.run.tally import recording_tally, saved_steps, training_tally

    folder = Run.open(args.run)
    manifest = folder.manifest
    training, recording = training_tally(folder), recording_tally(folder) if manifest.pooling else None
    if args.json:
        status = {
            **_pace(training),
            "kept": training.kept,
            "non_finite": training.non_finite,
            "saved_steps": saved_steps(folder),
            "skipped": len(folder.skipped),
            "classes": {label: asdict(counts) for label, counts in training.classes.items()},
            "activations": recording and _pace(recording),
        }
        print(json.dumps(status, indent=2))
    else:
        print(f"{manifest.model}, layers {','.join(map(str, manifest.layers))}, {manifest.recipe} recipe\n")
        print(counts_text(training if manifest.max_loss else None, recording))
        warn_of_skipped(folder)


def _pace(tally: "Tally") -> dict[str, Any]:
    return {name: getattr(tally, name) for name in ("total", "done", "complete", "seconds", "rate", "seconds_left")}
