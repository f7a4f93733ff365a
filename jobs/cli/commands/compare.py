"""Compare a run's style vectors, recommend a strength for each, and write a report.

The same command resumes, and answers that were generated before are used again.
"""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

from jobs.cli.flags import add_device_flags, add_prompt_flags, finite_float, model_name, positive_int
from jobs.work.signals import exiting_on_signal

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BUILT_IN_JUDGES = ("embedding", "vader")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder")
    parser.add_argument("--config", type=Path, metavar="FILE.toml", help="read flags from a file")
    add_comparison_flags(parser)
    add_device_flags(parser)


def add_comparison_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("comparison").add_argument
    add(
        "--prompts",
        type=Path,
        nargs="+",
        default=[],
        metavar="PATH",
        help="files with a prompt a line, named for their kind (subjective.txt, factual.txt), or a folder of them "
        "(default: the bundled prompts)",
    )
    add("--strengths", type=_strengths, metavar="S,S", help="those to sweep (default: by each vector's size)")
    add("--max-new-tokens", type=positive_int, default=40, metavar="N", help="for an answer (default: 40)")
    add("--against", type=Path, nargs="+", default=[], metavar="OTHER_RUN", help="add that run's trained vectors")
    by_class: dict[str, Any] = {"type": _assignment, "nargs": "+", "default": []}
    add("--contrast", **by_class, metavar="CLASS=TEXT", help="such as positive=love negative=hate (default: the names)")
    add("--ask", **by_class, metavar="CLASS=TEXT", help="what the `prompted` baseline adds to each prompt")
    add = parser.add_argument_group("judges").add_argument
    add(
        "--judge",
        type=_judge,
        nargs="+",
        default=["embedding"],
        metavar="JUDGE",
        help="embedding, vader, or a classifier's hub name or folder; the first chooses (default: embedding)",
    )
    add("--judge-labels", **by_class, metavar="CLASS=LABEL", help="a judge's label for a class (default: its name)")
    add(
        "--embedding-model",
        type=model_name,
        default=EMBEDDING_MODEL,
        metavar="MODEL",
        help=f"for relevance and the embedding judge (default: {EMBEDDING_MODEL})",
    )
    add_prompt_flags(parser)


def models_needed(args: Namespace) -> list[str]:
    """The hub models that a comparison loads, besides the run's own."""
    names = [args.embedding_model, *(name for name in args.judge if name not in BUILT_IN_JUDGES)]
    return [name for name in dict.fromkeys(names) if not Path(name).exists()]


def check(args: Namespace) -> None:
    """Refuse bad flags without loading any weights. Where `args` names a RUN that exists, they must suit it too."""
    from jobs.compare.protocol import check_flags

    check_flags(args)


@exiting_on_signal()
def run(args: Namespace) -> None:
    from jobs.compare.comparison import compare
    from jobs.run.folder import Run

    compare(Run.open(args.run), args)


def _strengths(text: str) -> list[float]:
    if strengths := sorted({finite_float(word) for word in text.split(",")} - {0}):
        return strengths
    raise ArgumentTypeError("0 is the unsteered model, which is always measured. Give others, such as 1,2,4")


def _judge(text: str) -> str:
    return text if text in BUILT_IN_JUDGES else model_name(text)


def _assignment(text: str) -> str:
    """It is split once the classes are known, since either side may hold an equals sign."""
    if "=" not in text.strip()[1:-1]:
        raise ArgumentTypeError(f"{text!r} names no class. Write CLASS=..., once for each class, with spaces between")
    return text
