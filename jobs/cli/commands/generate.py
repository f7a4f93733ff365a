"""Answer a prompt, steered by style vectors."""

import json
from argparse import ArgumentParser, Namespace

from jobs.cli.flags import flag_type
from jobs.cli.steered import Steered, add_steering_flags
from jobs.corpus.prompts import read_prompts
from jobs.settings import values
from steering.errors import InputError

PROMPTS_AT_A_TIME = 16


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", metavar="PROMPT")
    parser.add_argument(
        "--prompts", type=flag_type(values.path), metavar="FILE", help="a prompt a line; the answers are JSON Lines"
    )
    add_steering_flags(parser)


def run(args: Namespace) -> None:
    if (args.prompt is None) == (args.prompts is None):
        raise InputError("Give either a PROMPT or --prompts FILE.")
    prompts = read_prompts(args.prompts) if args.prompts else []
    steered = Steered(args)
    if not prompts:
        steered.stream(args.prompt)
    for start in range(0, len(prompts), PROMPTS_AT_A_TIME):
        batch = prompts[start : start + PROMPTS_AT_A_TIME]
        for prompt, answer in zip(batch, steered.answers(batch), strict=True):
            print(json.dumps({"prompt": prompt, "answer": answer}), flush=True)
