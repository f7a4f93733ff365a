"""`generate` and `chat`: answers from a model that style vectors steer."""

import logging
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from jobs.cli.flags import add_flags, flag_type
from jobs.cli.vectors import add_vector_flags, load_model_for, pair_with_strengths, read_mix
from jobs.corpus.prompts import prompts_with_places
from jobs.settings import ModelSettings, PromptSettings, values
from jobs.settings.base import setting
from jobs.wording import counted, json_line, printable
from steering.errors import InputError

if TYPE_CHECKING:
    from steering.model.chat import Messages

log = logging.getLogger(__name__)

CHAT_COMMANDS = "The commands are /strength S, /reset and /quit."


def _temperature(text: str) -> float:
    temperature = values.finite_float(text)
    if temperature == 0:
        return temperature
    return values.positive_float(text)


def _probability(text: str) -> float:
    value = values.positive_float(text)
    if value > 1:
        raise ValueError(f"{text!r} is above 1")
    return value


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(ModelSettings, PromptSettings):
    """decoding, which is greedy unless one of the first three is given"""

    temperature: float | None = setting(_temperature, "T", "0 is greedy (default when sampling: 1)")
    top_p: float | None = setting(_probability, "P", "sample from the likeliest tokens that make up P")
    top_k: int | None = setting(values.positive_int, "K", "sample from the K likeliest tokens")
    seed: int | None = setting(values.whole_number, "N", "makes sampling repeatable")
    repetition_penalty: float = setting(values.positive_float, "X", "default: 1, which is none", 1.0)
    max_new_tokens: int = setting(values.positive_int, "N", "default: 128", 128)


def add_steering_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("steering").add_argument
    add_vector_flags(add)
    add("--mode", choices=("add", "ablate", "cap"), help="add the vector, take its direction out, or cap that")
    add("--threshold", type=flag_type(values.finite_float), default=0.0, metavar="X", help="for cap, as a score")
    add("--answer-only", action="store_true", help="steer only the answer: the last prompt token and the new tokens")
    add("--no-answer-only", action="store_true", help="steer the prompt too, whatever the comparison did")
    add_flags(parser, GenerateSettings)


class Steered:
    """A model with the vectors that the flags name. The flags are checked before the weights load."""

    def __init__(self, args: Namespace) -> None:
        import torch

        from steering.model.prompts import read_template

        settings = GenerateSettings(**args.given)
        self.settings = settings
        read_template(settings.prompt_template or "none")
        if args.answer_only and args.no_answer_only:
            raise InputError("Give --answer-only or --no-answer-only, not both.")
        self._answer_only: bool | None = None  # None leaves it to each vector
        if args.answer_only or args.no_answer_only:
            self._answer_only = args.answer_only
        self._mode = args.mode
        self._threshold = args.threshold
        if args.threshold and args.mode != "cap":
            raise InputError("--threshold is for --mode cap. Give that too.")
        mix = read_mix(pair_with_strengths(args.vectors), args.only_layers, args.mode)
        self.lm, mix = load_model_for(mix, settings)
        self.styles = mix.styles
        self.strengths = mix.strengths
        seed = torch.seed() if settings.seed is None else settings.seed % 2**64
        torch.manual_seed(seed)

    def stream(self, prompt: "str | Messages") -> str:
        """Print the answer as it comes, and return it."""
        from steering.generation import Streamer

        ids = self._ids(prompt)
        streamer = Streamer(self.lm, partial(print, end="", flush=True))
        [answer] = self._answers([ids], streamer=streamer)
        print(flush=True)
        return answer

    def has_room(self, prompt: "str | Messages") -> bool:
        from steering.model.continuation import has_room

        return has_room(self.lm, len(self._ids(prompt)), self.settings.max_new_tokens)

    def print_answers(self, prompts: Sequence[tuple[str, "str | Messages"]]) -> None:
        """Print a JSON line for each prompt, in order and as soon as possible.

        All prompts are checked before any is answered. Each comes with its place in the file, for error messages.
        """
        from steering.model.continuation import require_room
        from steering.passes.batching import decoding_batcher
        from steering.progress import ProgressBar

        new_tokens = self.settings.max_new_tokens
        rows = []
        for place, prompt in prompts:
            try:
                rows.append(self._ids(prompt))
                require_room(self.lm, len(rows[-1]), new_tokens)
            except InputError as error:
                raise InputError(f"{place}: {error}") from None

        answers: dict[int, str] = {}  # by the prompt's number
        printed = 0

        def print_ready(batch: list[int], row: int, answer: str) -> None:
            nonlocal printed
            answers[batch[row]] = answer
            bar.update(len(answers) - bar.n)
            while printed in answers:
                _, prompt = prompts[printed]
                if sys.stdout.isatty():
                    bar.clear()
                print(json_line({"prompt": prompt, "answer": answers[printed]}), flush=True)
                printed += 1

        def answer_batch(batch: list[int]) -> None:
            unanswered = [number for number in batch if number not in answers]  # This may be a retry.
            if unanswered:
                self._answers([rows[number] for number in unanswered], on_answer=partial(print_ready, unanswered))

        batcher = decoding_batcher(self.lm, range(len(rows)), lambda number: len(rows[number]) + new_tokens)
        with ProgressBar("Answering", len(rows), "prompts") as bar:
            batcher.run(answer_batch)

    def _ids(self, prompt: "str | Messages") -> list[int]:
        from steering.model.prompts import prompt_ids

        return prompt_ids(self.lm, prompt, self.settings.prompt_template, self.settings.system, self.settings.thinking)

    def _answers(self, rows: list[list[int]], **options: Any) -> list[str]:
        from steering.generation import answer_rows

        steering_options = {"answer_only": self._answer_only, "mode": self._mode, "threshold": self._threshold}
        with ExitStack() as blocks:
            for style, strength in zip(self.styles, self.strengths, strict=True):
                blocks.enter_context(style.apply(self.lm.model, strength, **steering_options))
            return answer_rows(self.lm, rows, **_decoding_options(self.settings), **options)


def _decoding_options(settings: GenerateSettings) -> dict[str, Any]:
    options = {"max_new_tokens": settings.max_new_tokens, "repetition_penalty": settings.repetition_penalty}
    asks_for_sampling = settings.temperature or settings.top_p or settings.top_k
    if settings.temperature == 0 or not asks_for_sampling:
        return options
    sampling = {
        "temperature": settings.temperature or 1.0,
        "top_p": settings.top_p or 1.0,
        "top_k": settings.top_k or 0,
    }
    return {**options, **sampling, "do_sample": True}


def add_generate_flags(parser: ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", type=flag_type(values.words), metavar="PROMPT")
    parser.add_argument(
        "--prompts", type=flag_type(values.path), metavar="FILE", help="a prompt a line; the answers are JSON Lines"
    )
    add_steering_flags(parser)


def generate(args: Namespace) -> None:
    """Answer a prompt, steered by style vectors."""
    if (args.prompt is None) == (args.prompts is None):
        raise InputError("Give either a PROMPT or --prompts FILE.")
    prompts = prompts_with_places(args.prompts) if args.prompts else []
    steered = Steered(args)
    if prompts:
        steered.print_answers(prompts)
    else:
        steered.stream(args.prompt)


def chat(args: Namespace) -> None:
    """Talk with a steered model. Each line of standard input is a turn, so it also works from a pipe.

    /strength S changes the strength, with a number for each vector. /reset forgets the conversation, and /quit or
    Ctrl-D ends it. In a terminal, Ctrl-C drops the answer under way. Begin a line with // to send a leading /.
    """
    steered = Steered(args)
    messages: list[dict[str, str]] = []
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        log.info("%s %s", _steering_summary(steered), CHAT_COMMANDS)
    raw_lines = _typed_lines() if is_terminal else _piped_lines()
    for raw_line in raw_lines:
        line = raw_line.strip()
        if not line:
            continue
        if line in ("/quit", "/exit"):
            return
        try:
            if line.startswith("/") and not line.startswith("//"):
                _run_chat_command(line, steered, messages)
            else:
                _answer_turn(line.removeprefix("/"), steered, messages)
        except (InputError, KeyboardInterrupt) as error:
            if not is_terminal:  # a script must not go on as if the line had worked
                raise
            print(f"error: {error}" if isinstance(error, InputError) else "", file=sys.stderr)


def _answer_turn(text: str, steered: Steered, messages: list[dict[str, str]]) -> None:
    """Print the answer, and add both turns to `messages`.

    The whole conversation is read again for each answer, so a new strength holds for all of it.
    """
    turn = {"role": "user", "content": text}
    _forget_oldest_turns(messages, turn, steered)
    answer = steered.stream([*messages, turn]).strip()
    messages += [turn, {"role": "assistant", "content": answer}]


def _run_chat_command(line: str, steered: Steered, messages: list[dict[str, str]]) -> None:
    command, *arguments = line.replace(",", " ").split()
    if command == "/reset":
        messages.clear()
    elif command == "/strength":
        if arguments:
            steered.strengths = _parse_strengths(arguments, steered)
        log.info("%s", _steering_summary(steered))
    else:
        raise InputError(f"There is no command {printable(command)}. {CHAT_COMMANDS}")


def _forget_oldest_turns(messages: list[dict[str, str]], turn: dict[str, str], steered: Steered) -> None:
    """Drop as few of the oldest exchanges as make room for the new turn.

    If the turn is too long by itself, nothing is dropped, since answering it will be refused.
    """
    exchange_starts = range(0, len(messages) + 1, 2)
    fitting_starts = (start for start in exchange_starts if steered.has_room([*messages[start:], turn]))
    dropped = next(fitting_starts, 0)
    if dropped:
        del messages[:dropped]
        log.warning("The chat has outgrown the model's context, so it forgets its oldest %s.", counted(dropped, "turn"))


def _parse_strengths(words: list[str], steered: Steered) -> list[float]:
    if len(words) != len(steered.styles):
        raise InputError(f"The chat has {counted(len(steered.styles), 'vector')}. Give /strength a number for each.")
    try:
        return list(map(values.finite_float, words))
    except ValueError as error:
        raise InputError(f"There is a bad strength: {error}.") from None


def _steering_summary(steered: Steered) -> str:
    if not steered.styles:
        return "The model is unsteered."
    pairs = zip(steered.styles, steered.strengths, strict=True)
    parts = [f"{style.label} at strength {strength:g}" for style, strength in pairs]
    return printable(f"Steering toward {', '.join(parts)}.")


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):  # where readline exists, importing it gives `input` editing and a history
        import_module("readline")
    with suppress(EOFError):
        while True:
            yield input("> ")
    print()


def _piped_lines() -> Iterator[str]:
    if hasattr(sys.stdin, "reconfigure"):
        sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape")
    for number, line in enumerate(sys.stdin, 1):
        has_undecodable_bytes = any("\udc80" <= char <= "\udcff" for char in line)
        if "\0" in line or has_undecodable_bytes:
            raise InputError(f"Line {number} of standard input is not UTF-8. Save the file as that.")
        yield line.removeprefix("\ufeff")
