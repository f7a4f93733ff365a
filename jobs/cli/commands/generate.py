"""Answer a prompt, steered by style vectors."""

import json
import logging
import operator
from argparse import Action, ArgumentParser, Namespace
from contextlib import ExitStack
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jobs.cli.flags import add_flags, flag_type
from jobs.settings import DEFAULT_MODEL, ModelSettings, PromptSettings, values
from jobs.settings.base import setting
from steering.errors import InputError

if TYPE_CHECKING:
    from steering import LanguageModel, StyleVector

log = logging.getLogger(__name__)

PROMPTS_AT_A_TIME = 16


def _temperature(text: str) -> float:
    return values.finite_float(text) and values.positive_float(text)


def _probability(text: str) -> float:
    if (value := values.positive_float(text)) > 1:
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


class _InOrder(Action):
    """Keeps --vector and --strength in one list, since their order pairs them."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, value: Any, option: str | None = None) -> None:
        namespace.steering = [*namespace.steering, value]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", metavar="PROMPT")
    parser.add_argument(
        "--prompts", type=flag_type(values.path), metavar="FILE", help="a prompt a line; the answers are JSON Lines"
    )
    add = parser.add_argument_group("steering").add_argument
    in_order: dict[str, Any] = {"action": _InOrder, "dest": "steering", "default": []}
    path, number = flag_type(values.path), flag_type(values.finite_float)
    add("--vector", type=path, metavar="FILE", help="a style vector; several add up (default: unsteered)", **in_order)
    add("--strength", type=number, metavar="S", help="of the vector before it (default: recommended, or 1)", **in_order)
    add("--answer-only", action="store_true", help="steer only the answer: the last prompt token and the new tokens")
    add("--no-answer-only", action="store_true", help="steer the prompt too, whatever the comparison did")
    add_flags(parser, GenerateSettings)


def run(args: Namespace) -> None:
    import torch

    from jobs.corpus.prompts import read_prompts
    from jobs.models import load_model
    from steering.model.loading import load_config
    from steering.model.prompts import read_template

    if (args.prompt is None) == (args.prompts is None):
        raise InputError("Give either a PROMPT or --prompts FILE.")
    settings = GenerateSettings(**args.given)
    prompts = read_prompts(args.prompts) if args.prompts else None
    read_template(settings.prompt_template or "none")
    if args.answer_only and args.no_answer_only:
        raise InputError("Give --answer-only or --no-answer-only, not both.")
    parts = _scaled(args.steering)
    style = reduce(operator.add, (part for part, _ in parts)) if parts else None  # which also checks that they agree
    name, revision = settings.model or (style.model if style else DEFAULT_MODEL), settings.revision
    if style:
        revision = revision or (style.metadata.get("revision") if name == style.model else None)
        style.require_fit(load_config(name, revision=revision, trust_remote_code=settings.trust_remote_code), name)

    lm = load_model(settings, name, revision, settings.dtype)
    torch.manual_seed(torch.seed() if settings.seed is None else settings.seed % 2**64)
    with ExitStack() as steering:
        for mode in (False, True):
            if own := [
                part for part, stored in parts if mode == (args.answer_only or (stored and not args.no_answer_only))
            ]:
                steering.enter_context(reduce(operator.add, own).apply(lm.model, answer_only=mode))
        if prompts:
            _answer_each(lm, prompts, settings)
        else:
            _stream(lm, args.prompt, settings)


def _scaled(words: list[Path | float]) -> list[tuple["StyleVector", bool]]:
    """Each vector at its strength, and whether its comparison steered only the answer."""
    from steering import StyleVector

    if len(words) == 2 and isinstance(words[0], float):  # with one vector, the order cannot mislead
        words = words[::-1]
    parts = []
    for before, word, after in zip([None, *words], words, [*words[1:], None], strict=False):
        if isinstance(word, Path):
            style = StyleVector.load(word)
            if not style.usable and not isinstance(after, float):
                log.warning("The comparison found no usable strength for %s. It is used at 1; try --strength.", word)
            parts.append(((after if isinstance(after, float) else style.strength) * style, style.answer_only))
        elif not isinstance(before, Path):
            raise InputError(f"--strength {word:g} belongs to no vector. Write --vector FILE --strength S for each.")
    return parts


def _stream(lm: "LanguageModel", prompt: str, settings: GenerateSettings) -> None:
    from transformers import TextStreamer

    from steering import generate

    streamer = TextStreamer(
        lm.tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    generate(
        lm, prompt, template=settings.prompt_template, system=settings.system, streamer=streamer, **_decoding(settings)
    )


def _answer_each(lm: "LanguageModel", prompts: list[str], settings: GenerateSettings) -> None:
    from steering.model.continuation import continue_rows, decode
    from steering.model.prompts import prompt_ids

    for start in range(0, len(prompts), PROMPTS_AT_A_TIME):
        batch = prompts[start : start + PROMPTS_AT_A_TIME]
        rows = [prompt_ids(lm, prompt, settings.prompt_template, settings.system) for prompt in batch]
        for prompt, answer in zip(batch, continue_rows(lm, rows, **_decoding(settings)), strict=True):
            print(json.dumps({"prompt": prompt, "answer": decode(lm, answer)}), flush=True)


def _decoding(settings: GenerateSettings) -> dict[str, Any]:
    options = {"max_new_tokens": settings.max_new_tokens, "repetition_penalty": settings.repetition_penalty}
    if settings.temperature == 0 or not (settings.temperature or settings.top_p or settings.top_k):
        return options
    sampling = {
        "temperature": settings.temperature or 1.0,
        "top_p": settings.top_p or 1.0,
        "top_k": settings.top_k or 0,
    }
    return {**options, **sampling, "do_sample": True}
