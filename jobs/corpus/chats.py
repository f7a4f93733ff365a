"""Chats as people save them in a cell, and a row's prompt: a text, or for several turns their JSON."""

import ast
import json
import re
import unicodedata
from contextlib import suppress
from typing import Any, NamedTuple

SYSTEM, USER, ASSISTANT = "system", "user", "assistant"
INSTRUCTING = (SYSTEM, "developer")
_ROLES = {
    **{role: role for role in (*INSTRUCTING, USER, ASSISTANT)},
    **{role: role for role in ("tool", "function", "function_call", "observation", "ipython")},
    **{"human": USER, "gpt": ASSISTANT, "chatgpt": ASSISTANT, "model": ASSISTANT},  # ShareGPT, HH-RLHF and Gemma
}
_WRITTEN_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_WRITTEN_TURN = re.compile(r"""\s*\{\s*["'](role|content|from|value)["']\s*:""")
_WRITTEN_REQUEST = re.compile(r"""\s*\{\s*["']messages["']\s*:""")
_TRANSCRIPT = re.compile(r"\s*Human: .*\n\nAssistant:", re.DOTALL)
# A tag that is only mentioned has a space or a mark after it.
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
    is_answer: bool = False  # it is the assistant's, is no bare tool call, and is not marked as not for training


class BadChat(ValueError):
    """Its message is the reason why the row is skipped."""


def turns_in(cell: object) -> list[Turn] | None:
    """None for a cell that holds no chat."""
    if isinstance(cell, str) and "Human: " in cell and _TRANSCRIPT.match(text := normalised(cell)):
        _, *parts = re.split(r"(?:^|\n\n)(Human|Assistant):", text)
        cell = [{"role": role, "content": content} for role, content in zip(parts[::2], parts[1::2], strict=True)]
    elif isinstance(cell := unpacked(cell), dict):
        cell = [cell] if is_turn(cell) else as_list(cell.get("messages"))
    if isinstance(cell, list) and cell and isinstance(cell[0], dict) and not {"role", "from"}.isdisjoint(cell[0]):
        return list(map(_turn, cell))
    return None


def unpacked(cell: object) -> object:
    """A chat, a turn or OpenAI's `{"messages": ...}` that a table has saved as text. Any other cell stays as it is."""
    if not isinstance(cell, str) or "{" not in cell:
        return cell
    if _WRITTEN_CHAT.match(cell) or _WRITTEN_REQUEST.match(cell):
        return parsed(cell)
    with suppress(BadChat):  # it may be an answer in JSON
        if _WRITTEN_TURN.match(cell) and is_turn(turn := parsed(cell)):
            return turn
    return cell


def parsed(cell: str) -> Any:
    """A table saves a list as JSON, or as Python or NumPy prints it. NumPy puts no commas between the items."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell, strict=False)
    try:
        return ast.literal_eval(re.sub(r"\}\r?\n\s*\{", "}, {", cell.strip()))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise BadChat("a chat that is cut off or damaged") from None


def as_list(value: Any) -> Any:
    """pandas holds a nested list as an array."""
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
    if not (turns := [turn for turn in turns if turn.content or turn.role not in INSTRUCTING]):
        return ""
    if turns[-1].role in (*INSTRUCTING, ASSISTANT):
        raise BadChat("no turn of the user's before the answer")
    if len(turns) == 1 and turns[0].role == USER and not _WRITTEN_CHAT.match(turns[0].content):
        return turns[0].content
    return json.dumps([{"role": turn.role, "content": turn.content} for turn in turns], ensure_ascii=False)


def messages_of(prompt: str) -> str | list[dict[str, str]]:
    """The reverse of `prompt_of`."""
    return json.loads(prompt) if _WRITTEN_CHAT.match(prompt) else prompt


def normalised(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n").strip()


def without_reasoning(text: str) -> str:
    """Many templates open the reasoning themselves, so that an answer has only its end."""
    if text.startswith("[THINK]"):  # Mistral's marks
        text = text.partition("[/THINK]")[2].lstrip()
    if "</think>" in text and (reasoning := _REASONING.match(text)):
        text = text[reasoning.end() :]
    return "" if text.startswith("<think>") else text


def is_templated(text: str) -> bool:
    return _TEMPLATED.match(text) is not None


def _turn(turn: object) -> Turn:
    own = turn if isinstance(turn, dict) else {}
    name, content = own.get("role", own.get("from")), as_list(own.get("content", own.get("value")))
    calls = as_list(own.get("tool_calls")) or own.get("function_call")
    if isinstance(content, list) and all(isinstance(part, dict) and _is_text(part) for part in content):
        texts = [part for part in content if part["type"].endswith("text")]
        content = "\n".join(part.get("text") or part.get("value") or "" for part in texts)
    elif role_in(name) not in (*INSTRUCTING, USER, ASSISTANT) and isinstance(content, dict | list):
        content = _as_json(content)  # a tool's result
    if not isinstance(name, str) or not (isinstance(content, str) or (content is None and calls)):
        raise BadChat("a chat with a turn that is not text")
    if not (role := role_in(name)):  # or a misspelt last turn would make an earlier one the text
        raise BadChat("a chat with a role that is not system, user, assistant or tool")
    text = normalised(content or "")
    if role != ASSISTANT:
        return Turn(role, text)
    text = without_reasoning(text)
    if calls:  # as text, they reach the model through any template
        return Turn(role, f"{text}\n{_as_json(calls)}".strip())
    marks = (str(own.get(key)).lower() for key in ("weight", "train", "loss"))  # OpenAI's, Axolotl's and SWIFT's
    return Turn(role, text, is_answer={"0", "0.0", "false"}.isdisjoint(marks))


def _is_text(part: dict[str, Any]) -> bool:
    return part.get("type") in ("text", "input_text", "output_text", "thinking", "reasoning")


def _as_json(value: object) -> str:
    return json.dumps(
        value, ensure_ascii=False, default=lambda own: as_list(own) if hasattr(own, "tolist") else str(own)
    )
