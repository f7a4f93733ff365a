"""Parses chats that are saved in a table's cell, and stores a row's prompt as a text or as its turns in JSON."""

import ast
import json
import re
import unicodedata
from contextlib import suppress
from typing import Any, NamedTuple

SYSTEM = "system"
USER = "user"
ASSISTANT = "assistant"
SYSTEM_ROLES = (SYSTEM, "developer")
_ROLES = {
    **{role: role for role in (*SYSTEM_ROLES, USER, ASSISTANT)},
    **{role: role for role in ("tool", "function", "function_call", "observation", "ipython")},
    **{"human": USER, "gpt": ASSISTANT, "chatgpt": ASSISTANT, "model": ASSISTANT},  # ShareGPT, HH-RLHF and Gemma
}
_WRITTEN_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_WRITTEN_TURN = re.compile(r"""\s*\{\s*["'](role|content|from|value)["']\s*:""")
_WRITTEN_REQUEST = re.compile(r"""\s*\{\s*["']messages["']\s*:""")
_TRANSCRIPT = re.compile(r"\s*Human: .*\n\nAssistant:", re.DOTALL)
# A lone </think> with a space or punctuation after it is only being mentioned, and ends no reasoning.
_REASONING = re.compile(r"(<think>.*</think>|(?!.*<think>).*</think>(?=\s*\n|\w|$))\s*", re.DOTALL)
_TEMPLATED = re.compile(
    r"""(<s>|<bos>|<\|begin_of_text\|>|<\|startoftext\|>|<\|endoftext\|>|<.begin.of.sentence.>)?\s*
    (\[INST\].*\[/INST\] | \[SYSTEM_PROMPT\] | <.User.> | <\|(system|user)\|>
    | (<\|im_start\|>|<\|start_header_id\|>|<\|header_start\|>|<\|start_of_role\|>|<\|start\|>|<start_of_turn>|<\|turn>)
      (system|user)
    | (Below\ is\ an\ instruction[^\n]*\s*)?\#\#\#\ (Instruction|Human):.*\#\#\#\ (Response|Assistant):)""",
    re.DOTALL | re.VERBOSE,
)
TEMPLATED = "already in a chat template, whose markup would be trained; give the turns, or the prompt and the answer"


class Turn(NamedTuple):
    role: str
    content: str
    is_answer: bool = False  # an assistant's turn that calls no tool and is not excluded from training


class BadChat(ValueError):
    """A chat cannot be used. The message is the reason that is reported for skipping its row."""


def turns_in(cell: object) -> list[Turn] | None:
    """Return the turns of the chat in a cell, or None if the cell holds no chat."""
    messages = _messages_in(cell)
    if not isinstance(messages, list) or not messages:
        return None
    first = messages[0]
    if isinstance(first, dict) and ("role" in first or "from" in first):
        return [_parse_turn(message) for message in messages]
    return None


def _messages_in(cell: object) -> object:
    """Return a chat in any of its saved forms as a list of messages. Another kind of cell may give any value."""
    if isinstance(cell, str) and "Human: " in cell:
        text = normalised(cell)
        if _TRANSCRIPT.match(text):
            _, *parts = re.split(r"(?:^|\n\n)(Human|Assistant):", text)
            return [{"role": role, "content": content} for role, content in zip(parts[::2], parts[1::2], strict=True)]
    cell = unpacked(cell)
    if not isinstance(cell, dict):
        return cell
    return [cell] if is_turn(cell) else as_list(cell.get("messages"))


def unpacked(cell: object) -> object:
    """Parse a chat, a turn or OpenAI's `{"messages": ...}` that is saved as text. Return any other cell unchanged."""
    if not isinstance(cell, str) or "{" not in cell:
        return cell
    if _WRITTEN_CHAT.match(cell) or _WRITTEN_REQUEST.match(cell):
        return parsed(cell)
    if _WRITTEN_TURN.match(cell):
        with suppress(BadChat):  # the cell may be an answer in JSON, and not a turn
            value = parsed(cell)
            if is_turn(value):
                return value
    return cell


def parsed(cell: str) -> Any:
    """Parse a value that is saved as JSON, or as Python or NumPy prints it. NumPy puts no commas between items."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell, strict=False)
    try:
        return ast.literal_eval(re.sub(r"\}\r?\n\s*\{", "}, {", cell.strip()))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise BadChat("a chat that is cut off or damaged") from None


def as_list(value: Any) -> Any:
    """Convert a NumPy value to a Python one, since pandas holds a nested list as an array."""
    return value.tolist() if hasattr(value, "tolist") else value


def role_in(cell: object) -> str | None:
    return _ROLES.get(cell.strip().lower()) if isinstance(cell, str) else None


def is_turn(value: object) -> bool:
    return (
        isinstance(value, dict)
        and bool(role_in(value.get("role", value.get("from"))))
        and not {"content", "value", "tool_calls", "function_call"}.isdisjoint(value)
    )


def prompt_of(turns: list[Turn]) -> str:
    """Return the prompt as a row stores it: a single user turn as its text, and anything else as JSON."""
    turns = [turn for turn in turns if turn.content or turn.role not in SYSTEM_ROLES]
    if not turns:
        return ""
    if turns[-1].role in (*SYSTEM_ROLES, ASSISTANT):
        raise BadChat("no turn of the user's before the answer")
    if len(turns) == 1 and turns[0].role == USER and not _WRITTEN_CHAT.match(turns[0].content):
        return turns[0].content
    return json.dumps([{"role": turn.role, "content": turn.content} for turn in turns], ensure_ascii=False)


def messages_of(prompt: str) -> str | list[dict[str, str]]:
    """Return the text or the messages that `prompt_of` stored."""
    return json.loads(prompt) if _WRITTEN_CHAT.match(prompt) else prompt


def normalised(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n").strip()


def without_reasoning(text: str) -> str:
    """Remove the reasoning before an answer. The opening tag may be missing, since many chat templates write it."""
    if text.startswith("[THINK]"):  # Mistral's tags
        text = text.partition("[/THINK]")[2].lstrip()
    if "</think>" in text:
        reasoning = _REASONING.match(text)
        if reasoning:
            text = text[reasoning.end() :]
    return "" if text.startswith("<think>") else text


def is_templated(text: str) -> bool:
    return _TEMPLATED.match(text) is not None


def _parse_turn(message: object) -> Turn:
    fields = message if isinstance(message, dict) else {}
    role_name = fields.get("role", fields.get("from"))
    role = role_in(role_name)
    content = _flattened(as_list(fields.get("content", fields.get("value"))), role)
    tool_calls = as_list(fields.get("tool_calls")) or fields.get("function_call")

    is_text_or_call = isinstance(content, str) or (content is None and tool_calls)
    if not isinstance(role_name, str) or not is_text_or_call:
        raise BadChat("a chat with a turn that is not text")
    if not role:  # if a misspelt last turn were ignored, an earlier turn would become the answer
        raise BadChat("a chat with a role that is not system, user, assistant or tool")

    text = normalised(content or "")
    if role != ASSISTANT:
        return Turn(role, text)
    text = without_reasoning(text)
    if tool_calls:  # as text, they reach the model through any chat template
        return Turn(role, f"{text}\n{_as_json(tool_calls)}".strip())
    # OpenAI, Axolotl and SWIFT each have a key that excludes a turn from training.
    is_excluded = any(str(fields.get(key)).lower() in ("0", "0.0", "false") for key in ("weight", "train", "loss"))
    return Turn(role, text, is_answer=not is_excluded)


def _flattened(content: Any, role: str | None) -> Any:
    """Turn a list of text parts, or a tool's structured result, into a string. Return other content unchanged."""
    if isinstance(content, list) and all(isinstance(part, dict) and _is_text(part) for part in content):
        texts = [part for part in content if part["type"].endswith("text")]
        return "\n".join(part.get("text") or part.get("value") or "" for part in texts)
    if role not in (*SYSTEM_ROLES, USER, ASSISTANT) and isinstance(content, dict | list):
        return _as_json(content)
    return content


def _is_text(part: dict[str, Any]) -> bool:
    return part.get("type") in ("text", "input_text", "output_text", "thinking", "reasoning")


def _as_json(value: object) -> str:
    def serialisable(item: Any) -> Any:
        return item.tolist() if hasattr(item, "tolist") else str(item)

    return json.dumps(value, ensure_ascii=False, default=serialisable)
