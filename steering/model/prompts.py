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
BUILT_IN_TEMPLATES = {"none": "{prompt}", "alpaca": ALPACA}

LONGEST_INLINE_REQUEST = 200  # characters

_SLOT = re.compile(r"(\{prompt\}|\{system\})")


def prompt_ids(
    lm: LanguageModel,
    prompt: str | Messages,
    template: str | None = None,
    system: str | None = None,
    thinking: bool = False,
) -> list[int]:
    """Return the tokens after which the model answers the prompt.

    `template` is "alpaca", "none" or a file. By default it is the model's chat template, if there is one.
    """
    turns = [{"role": USER, "content": prompt}] if isinstance(prompt, str) else _checked(prompt)
    if turns[0]["role"] == SYSTEM:
        system_turn = turns.pop(0)
        system = "\n\n".join(text for text in (system, system_turn["content"]) if text)
    if template is None and lm.chat.source:
        if system:
            turns.insert(0, {"role": SYSTEM, "content": system})
        return lm.chat.prompt_ids(turns, thinking)
    return _prompt_template_ids(lm, turns, template, system)


def _prompt_template_ids(lm: LanguageModel, turns: Messages, template: str | None, system: str | None) -> list[int]:
    """Return the tokens of a chat in a prompt template, which is used in place of a chat template."""
    if not system:
        system = ALPACA_SYSTEM if template == "alpaca" else ""
    text = read_template(template or "none")
    _note_turn_marks(lm, text, turns)
    source = _as_chat_template(text, turns, has_system=bool(system))
    if template == "none":  # the user writes the whole text, control tokens and all
        whole_text = rendered(lm.tokenizer, turns, source, system=system)
        ids = lm.tokenizer(whole_text, add_special_tokens=False).input_ids
    else:
        ids = rendered(lm.tokenizer, turns, source, system=system, tokenize=True)

    bos = [lm.tokenizer.bos_token_id]
    model_expects_bos = lm.tokenizer("a").input_ids[:1] == bos
    if model_expects_bos and ids[:1] != bos:
        ids = bos + ids
    return ids or [lm.first_token()]


def _note_turn_marks(lm: LanguageModel, template: str, turns: Messages) -> None:
    """Record the line with which the template begins a user's turn, and warn of turns that imitate its marks."""
    before, _, after = template.partition("{prompt}")
    lines_before = before.replace("{system}", "").strip().splitlines()
    answer_mark = after.replace("{system}", "").strip()
    marks = [answer_mark]
    if lines_before:
        user_mark = lines_before[-1]
        lm.chat.turn_marks.add(f"\n{user_mark}")
        marks = [user_mark, answer_mark]
    lm.chat.warn_of_forged_turns(turns, marks)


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
    last = prompt[-1]
    return [*prompt[:-1], {**last, "content": with_request(last["content"], request)}]


def with_system(prompt: Prompt, text: str) -> Messages:
    """Return the prompt with this text as its system prompt, after any that it has."""
    first, *later = as_messages(prompt)
    if first["role"] == SYSTEM:
        return [{**first, "content": f"{first['content']}\n\n{text}"}, *later]
    return [{"role": SYSTEM, "content": text}, first, *later]


def read_template(template: str) -> str:
    if template in BUILT_IN_TEMPLATES:
        return BUILT_IN_TEMPLATES[template]
    file = Path(template).expanduser()
    if not file.exists():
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
    """Return Jinja source that repeats the prompt template for each user's turn, with the answers between.

    The source refers to the turns by index, and holds none of their text.
    """
    first_template = template
    if has_system and "{system}" not in template:
        first_template = "{system}\n\n" + template
    parts = []
    for index, turn in enumerate(turns):
        if turn["role"] == ASSISTANT:
            turn_template = "{prompt}\n\n"
        elif index == 0:
            turn_template = first_template
        else:
            turn_template = template
        slots = {
            "{prompt}": f"{{{{ messages[{index}].content }}}}",
            "{system}": "{{ system }}" if index == 0 else "",
        }
        parts += [slots.get(piece, literal(piece)) for piece in _SLOT.split(turn_template)]
    return "".join(parts)
