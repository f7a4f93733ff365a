"""From a user's prompt to the tokens that a model expects, through its chat template or a `--prompt-template`."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

from steering.errors import InputError
from steering.model.chat import ASSISTANT, SYSTEM, USER, Messages, literal, rendered
from steering.model.language_model import LanguageModel
from steering.text_files import read_text

Prompt = str | Messages

# The format that Alpaca was tuned on (Taori et al. 2023). Its tokenizer carries no chat template.
ALPACA_SYSTEM = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request."
)
ALPACA = "### Instruction:\n{prompt}\n\n### Response:\n"

LONGEST_INLINE_REQUEST = 200  # characters

_SLOT = re.compile(r"(\{prompt\}|\{system\})")


def prompt_ids(
    lm: LanguageModel,
    prompt: str | Messages,
    template: str | None = None,
    system: str | None = None,
    thinking: bool = False,
) -> list[int]:
    """`template` is "alpaca", "none" or a file. By default it is the model's chat template, if there is one."""
    turns = [{"role": USER, "content": prompt}] if isinstance(prompt, str) else _checked(prompt)
    if turns[0]["role"] == SYSTEM:
        system = "\n\n".join(filter(None, [system, turns.pop(0)["content"]]))
    if template is None and lm.chat.source:
        return lm.chat.prompt_ids([{"role": SYSTEM, "content": system}, *turns] if system else turns, thinking)
    system = system or (ALPACA_SYSTEM if template == "alpaca" else "")
    text = read_template(template or "none")
    before, _, after = (part.replace("{system}", "").strip() for part in text.partition("{prompt}"))
    if before:
        lm.chat.turn_marks.add(f"\n{before.splitlines()[-1]}")
    lm.chat.warn_of_forged_turns(turns, [*before.splitlines()[-1:], after])
    source = _as_chat_template(text, turns, has_system=bool(system))
    if template == "none":  # the user writes the whole text, control tokens and all
        ids = lm.tokenizer(rendered(lm.tokenizer, turns, source, system=system), add_special_tokens=False).input_ids
    else:
        ids = rendered(lm.tokenizer, turns, source, system=system, tokenize=True)
    bos = [lm.tokenizer.bos_token_id]
    lacks_bos = lm.tokenizer("a").input_ids[:1] == bos != ids[:1]
    return bos * lacks_bos + ids or [lm.first_token()]


def as_chat(turns: Sequence[str]) -> Messages:
    """Return the messages of a chat in which the user and the assistant take turns."""
    return [{"role": role, "content": text} for role, text in zip(cycle((USER, ASSISTANT)), turns)]


def last_turn(prompt: Prompt) -> str:
    """Return the words that the model answers."""
    return prompt if isinstance(prompt, str) else prompt[-1]["content"]


def as_messages(prompt: Prompt) -> Messages:
    return as_chat([prompt]) if isinstance(prompt, str) else prompt


def with_request(prompt: Prompt, request: str) -> Prompt:
    """Return the prompt with a request. A short one ends the last turn, and a long one is a system prompt."""
    if len(request) > LONGEST_INLINE_REQUEST:
        return with_system(prompt, request)
    if isinstance(prompt, str):
        return f"{prompt} {request}".strip()
    return [*prompt[:-1], {**prompt[-1], "content": with_request(prompt[-1]["content"], request)}]


def with_system(prompt: Prompt, text: str) -> Messages:
    """Return the prompt with this text as its system prompt, after any that it has."""
    first, *later = as_messages(prompt)
    if first["role"] == SYSTEM:
        return [{**first, "content": f"{first['content']}\n\n{text}"}, *later]
    return [{"role": SYSTEM, "content": text}, first, *later]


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
    if not messages or messages[-1]["role"] in (SYSTEM, ASSISTANT):
        raise InputError("The messages must end with the user's turn, which the model answers.")
    return [dict(turn) for turn in messages]


def _as_chat_template(template: str, turns: Messages, *, has_system: bool) -> str:
    """The template once for each turn of the user's, with the answers between. No text of a turn is in it."""
    first = "{system}\n\n" + template if has_system and "{system}" not in template else template
    parts = []
    for place, turn in enumerate(turns):
        slots = {"{prompt}": f"{{{{ messages[{place}].content }}}}", "{system}": "" if place else "{{ system }}"}
        own = "{prompt}\n\n" if turn["role"] == ASSISTANT else template if place else first
        parts += [slots.get(piece, literal(piece)) for piece in _SLOT.split(own)]
    return "".join(parts)
