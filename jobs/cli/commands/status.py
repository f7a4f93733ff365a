"""Show how far a run has come: counts by class, rate and time left."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from jobs import api
from jobs.cli.flags import add_flags
from jobs.cli.summary import counts_text
from jobs.settings import StatusSettings


def add_arguments(parser: ArgumentParser) -> None:
    add_flags(parser, StatusSettings)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: Namespace) -> None:
    status = api.status(**args.given)
    if args.json:
        print(json.dumps(asdict(status), indent=2))  # saved batch scripts read `saved_steps` from this layout
    else:
        print(f"{status.model}, layers {','.join(map(str, status.layers))}, {status.recipe} recipe\n")
        print(counts_text(status))
