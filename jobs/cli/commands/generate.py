"""Answer a prompt, steered by style vectors."""

import json
import operator
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from contextlib import nullcontext
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jobs.cli.flags import DEFAULT_MODEL, add_model_flags, add_prompt_flags, finite_float, positive_float, positive_int
from steering.errors import InputError

if TYPE_CHECKING:
    from steering import LanguageModel, StyleVector

PROMPTS_AT_A_TIME = 16


class _InOrder(Action):
    """Keeps --vector and --strength in one list, since their order pairs them."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, value: Any, option: str | None = None) -> None:
        namespace.steering = [*namespace.steering, value]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", metavar="PROMPT")
    parser.add_argument("--prompts", type=Path, metavar="FILE", help="a prompt a line; the answers are JSON Lines")
    add = parser.add_argument_group("steering").add_argument
    in_order: dict[str, Any] = {"action": _InOrder, "dest": "steering", "default": []}
    add("--vector", type=Path, metavar="FILE", help="a style vector; several add up (default: unsteered)", **in_order)
    add(
        "--strength",
        type=finite_float,
        metavar="S",
        help="of the vector before it (default: recommended, or 1)",
        **in_order,
    )
    add("--answer-only", action="store_true", help="steer the answer's tokens and not the prompt's")
    add = parser.add_argument_group("decoding, which is greedy unless one of the first three is given").add_argument
    add("--temperature", type=_temperature, metavar="T", help="0 is greedy (default when sampling: 1)")
    add("--top-p", type=_share, metavar="P", help="sample from the likeliest tokens that make up P")
    add("--top-k", type=positive_int, metavar="K", help="sample from the K likeliest tokens")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add("--repetition-penalty", type=positive_float, default=1.0, metavar="X", help="default: 1, which is none")
    add("--max-new-tokens", type=positive_int, default=128, metavar="N", help="default: 128")
    add_prompt_flags(parser)
    add_model_flags(parser, default="the one that the vector names")


def run(args: Namespace) -> None:
    import torch

    from jobs.models import load_model
    from steering.model.loading import load_config
    from steering.model.prompts import read_prompts, read_template

    if (args.prompt is None) == (args.prompts is None):
        raise InputError("Give either a PROMPT or --prompts FILE.")
    prompts = read_prompts(args.prompts) if args.prompts else None
    read_template(args.prompt_template or "none")
    style = _combined(args.steering)
    name, revision = args.model or (style.model if style else DEFAULT_MODEL), args.revision
    if style:
        revision = revision or (style.metadata.get("revision") if name == style.model else None)
        style.require_fit(load_config(name, revision=revision, trust_remote_code=args.trust_remote_code), name)

    lm = load_model(args, name, revision, args.dtype)
    torch.manual_seed(torch.seed() if args.seed is None else args.seed % 2**64)
    with style.apply(lm.model, answer_only=args.answer_only) if style else nullcontext():
        if prompts:
            _answer_each(lm, prompts, args)
        else:
            _stream(lm, args)


def _combined(words: list[Path | float]) -> "StyleVector | None":
    """The sum of the vectors, each at its strength."""
    from steering import StyleVector

    if len(words) == 2 and isinstance(words[0], float):  # with one vector, the order cannot mislead
        words = words[::-1]
    parts = []
    for before, word, after in zip([None, *words], words, [*words[1:], None], strict=False):
        if isinstance(word, Path):
            style = StyleVector.load(word)
            parts.append((after if isinstance(after, float) else style.strength) * style)
        elif not isinstance(before, Path):
            raise InputError(f"--strength {word:g} belongs to no vector. Write --vector FILE --strength S for each.")
    return reduce(operator.add, parts) if parts else None


def _stream(lm: "LanguageModel", args: Namespace) -> None:
    from transformers import TextStreamer

    from steering import generate

    streamer = TextStreamer(
        lm.tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    generate(lm, args.prompt, template=args.prompt_template, system=args.system, streamer=streamer, **_decoding(args))


def _answer_each(lm: "LanguageModel", prompts: list[str], args: Namespace) -> None:
    from steering.model.continuation import continue_rows, decode
    from steering.model.prompts import prompt_ids

    for start in range(0, len(prompts), PROMPTS_AT_A_TIME):
        batch = prompts[start : start + PROMPTS_AT_A_TIME]
        rows = [prompt_ids(lm, prompt, args.prompt_template, args.system) for prompt in batch]
        for prompt, answer in zip(batch, continue_rows(lm, rows, **_decoding(args)), strict=True):
            print(json.dumps({"prompt": prompt, "answer": decode(lm, answer)}), flush=True)


def _decoding(args: Namespace) -> dict[str, Any]:
    options = {"max_new_tokens": args.max_new_tokens, "repetition_penalty": args.repetition_penalty}
    if args.temperature == 0 or not (args.temperature or args.top_p or args.top_k):
        return options
    sampling = {"temperature": args.temperature or 1.0, "top_p": args.top_p or 1.0, "top_k": args.top_k or 0}
    return {**options, **sampling, "do_sample": True}


def _temperature(text: str) -> float:
    return finite_float(text) and positive_float(text)


def _share(text: str) -> float:
    if (value := positive_float(text)) > 1:
        raise ArgumentTypeError(f"{text!r} is above 1")
    return value
