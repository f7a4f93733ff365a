"""Talk with a steered model. Each line of standard input is a turn, so it also works from a pipe.

/strength S changes the strength, with a number for each vector. /reset forgets the conversation, and /quit or Ctrl-D
ends it. In a terminal, Ctrl-C drops the answer under way. Begin a line with // to send one that begins with /.
"""

import logging
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module

from jobs.cli.steered import Steered, add_steering_flags
from jobs.settings import values
from jobs.wording import counted, printable
from steering.errors import InputError

log = logging.getLogger(__name__)

COMMANDS = "The commands are /strength S, /reset and /quit."


def add_arguments(parser: ArgumentParser) -> None:
    add_steering_flags(parser)


def run(args: Namespace) -> None:
    steered, messages, is_terminal = Steered(args), list[dict[str, str]](), sys.stdin.isatty()
    if is_terminal:
        log.info("%s %s", _setting(steered), COMMANDS)
    for line in filter(None, map(str.strip, _typed() if is_terminal else _piped())):
        if line in ("/quit", "/exit"):
            return
        try:
            _take(line, steered, messages)
        except (InputError, KeyboardInterrupt) as error:
            if not is_terminal:  # a script must not go on as if the line had worked
                raise
            print(f"error: {error}" if isinstance(error, InputError) else "", file=sys.stderr)


def _take(line: str, steered: Steered, messages: list[dict[str, str]]) -> None:
    """The whole conversation is read again for each answer, so a new strength holds for all of it."""
    word, *rest = line.replace(",", " ").split() or [line]
    if not line.startswith("/") or line.startswith("//"):
        turn = {"role": "user", "content": line.removeprefix("/")}
        messages += [turn, {"role": "assistant", "content": steered.stream([*messages, turn]).strip()}]
    elif word == "/reset":
        messages.clear()
    elif word == "/strength":
        if rest:
            steered.strengths = _strengths(rest, steered)
        log.info("%s", _setting(steered))
    else:
        raise InputError(f"There is no command {printable(word)}. {COMMANDS}")


def _strengths(words: list[str], steered: Steered) -> list[float]:
    if len(words) != len(steered.styles):
        raise InputError(f"The chat has {counted(len(steered.styles), 'vector')}. Give /strength a number for each.")
    try:
        return list(map(values.finite_float, words))
    except ValueError as error:
        raise InputError(f"There is a bad strength: {error}.") from None


def _setting(steered: Steered) -> str:
    parts = [f"{style.label} at strength {own:g}" for style, own in zip(steered.styles, steered.strengths, strict=True)]
    return printable(f"Steering toward {', '.join(parts)}.") if parts else "The model is unsteered."


def _typed() -> Iterator[str]:
    with suppress(ImportError):  # it gives `input` editing and a history, where there is one
        import_module("readline")
    with suppress(EOFError):
        while True:
            yield input("> ")
    print()


def _piped() -> Iterator[str]:
    if hasattr(sys.stdin, "reconfigure"):
        sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape")
    for number, line in enumerate(sys.stdin, 1):
        if "\0" in line or any("\udc80" <= char <= "\udcff" for char in line):
            raise InputError(f"Line {number} of standard input is not UTF-8. Save the file as that.")
        yield line.removeprefix("\ufeff")
