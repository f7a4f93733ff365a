"""From a user's prompt to the tokens that a model expects."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import jinja2

from steering.errors import InputError
from steering.model.language_model import LanguageModel
from steering.text_files import read_text

# The format that Alpaca was tuned on (Taori et al. 2023). Its tokenizer carries no chat template.
ALPACA_SYSTEM = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request."
)
ALPACA = "### Instruction:\n{prompt}\n\n### Response:\n"

_SLOT = re.compile(r"\{(prompt|system)\}")
OPEN_THINKING = re.compile(r"<think>(?!.*</think>)", re.DOTALL)
THINKING_WARNING = (
    "The model reasons before it answers, although thinking is off, so its answers hold the reasoning. "
    "A --prompt-template that ends in </think> may stop that."
)

Messages = Sequence[Mapping[str, Any]]  # each has a role and a content


def prompt_ids(
    lm: LanguageModel,
    prompt: str | Messages,
    template: str | None = None,
    system: str | None = None,
    thinking: bool = False,
) -> list[int]:
    """`template` is "alpaca", "none" or a file. By default it is the model's chat template, if there is one."""
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else _checked(prompt)
    if turns[0]["role"] == "system":
        system = "\n\n".join(filter(None, [system, turns.pop(0)["content"]]))
    if template is None and lm.tokenizer.chat_template:
        return lm.tokenizer(_chat(lm, turns, system, thinking), add_special_tokens=False).input_ids
    text = _filled(read_template(template or "none"), turns, system or (ALPACA_SYSTEM if template == "alpaca" else ""))
    has_bos = bool(lm.tokenizer.bos_token) and text.startswith(lm.tokenizer.bos_token)
    return lm.tokenizer(text, add_special_tokens=not has_bos).input_ids or [lm.first_token()]


def with_request(prompt: str | Messages, request: str) -> str | Messages:
    """The prompt with a request for a style at the end of its last turn."""
    if isinstance(prompt, str):
        return f"{prompt} {request}".strip()
    return [*prompt[:-1], {**prompt[-1], "content": with_request(prompt[-1]["content"], request)}]


def shows_thinking(lm: LanguageModel, prompt: Sequence[int], answer: Sequence[int]) -> bool:
    """Whether the prompt ends inside the tags of reasoning, or the answer has any."""
    return bool(OPEN_THINKING.search(lm.tokenizer.decode(prompt[-8:]))) or "think>" in lm.tokenizer.decode(answer)


def read_template(template: str) -> str:
    if template in (built_in := {"none": "{prompt}", "alpaca": ALPACA}):
        return built_in[template]
    if not (file := Path(template).expanduser()).exists():
        raise InputError(f"The prompt template {template} is not alpaca, none or a readable file.")
    text = read_text(file)
    if "{prompt}" not in text:
        raise InputError(f"The prompt template {template} has no {{prompt}}. Put that where the prompt goes.")
    return text


def _checked(messages: Messages) -> list[dict[str, Any]]:
    for turn in messages:
        if not isinstance(turn, Mapping) or not all(isinstance(turn.get(key), str) for key in ("role", "content")):
            raise InputError(f'{reprlib.repr(turn)} is no message. Write each as {{"role": "user", "content": "..."}}.')
    if not messages or messages[-1]["role"] in ("system", "assistant"):
        raise InputError("The messages must end with the user's turn, which the model answers.")
    return [dict(turn) for turn in messages]


def _filled(template: str, turns: Messages, system: str) -> str:
    """The template once for each turn of the user's, with the answers between."""
    first = "{system}\n\n" + template if system and "{system}" not in template else template
    parts: list[str] = []
    for turn in turns:
        slots = {"prompt": turn["content"], "system": "" if parts else system}
        if turn["role"] == "assistant":
            parts.append(f"{turn['content']}\n\n")
        else:  # in one pass and with no str.format, so that braces in the template or the prompt stay text
            parts.append(_SLOT.sub(partial(_value, slots), template if parts else first))
    return "".join(parts)


def _value(slots: Mapping[str, str], slot: re.Match[str]) -> str:
    return slots[slot[1]]


def _chat(lm: LanguageModel, turns: Messages, system: str | None, thinking: bool) -> str:
    """Some templates refuse a system turn, and some pass over it. Its text then goes before the first turn's."""
    render = partial(lm.tokenizer.apply_chat_template, add_generation_prompt=True, tokenize=False)
    render = partial(render, enable_thinking=thinking)
    if system:
        with suppress(jinja2.TemplateError):
            text, other = (render([{"role": "system", "content": own}, *turns]) for own in (system, f"{system}."))
            if text != other:
                return text
        turns = [{**turns[0], "content": f"{system}\n\n{turns[0]['content']}"}, *turns[1:]]
    try:
        return render(turns)
    except jinja2.TemplateError as error:
        raise InputError(f"The chat template of {lm.name} failed: {error}. Choose a --prompt-template.") from error
