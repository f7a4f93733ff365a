"""Chats in a table's cells, and a row's prompt: a text, or for several turns their JSON."""

import ast
import json
import re
import unicodedata
from contextlib import suppress
from typing import Any

Turns = list[dict[str, str]]  # each has a role and a content

SYSTEM, USER, ASSISTANT = "system", "user", "assistant"
_ROLES = {
    **{role: role for role in (SYSTEM, USER, ASSISTANT, "developer")},
    **{role: role for role in ("tool", "function", "function_call", "observation", "ipython")},
    **{"human": USER, "gpt": ASSISTANT, "model": ASSISTANT},  # ShareGPT's, HH-RLHF's and Gemma's names
}
_WRITTEN_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_TRANSCRIPT = re.compile(r"\s*Human: .*\n\nAssistant:", re.DOTALL)


class BadChat(ValueError):
    """Its message is the reason why the row is skipped."""


def turns_in(cell: object) -> Turns | None:
    """None for a cell that holds no chat."""
    if isinstance(cell, str) and "Human: " in cell and _TRANSCRIPT.match(text := normalised(cell)):
        _, *parts = re.split(r"(?:^|\n\n)(Human|Assistant):", text)
        cell = [{"role": role, "content": content} for role, content in zip(parts[::2], parts[1::2], strict=True)]
    elif isinstance(cell, str) and _WRITTEN_CHAT.match(cell):
        cell = _parsed(cell.strip())
    if isinstance(cell, list) and cell and isinstance(cell[0], dict) and not {"role", "from"}.isdisjoint(cell[0]):
        return list(map(_turn, cell))
    return None


def answer_and_prompt(chat: Turns, given: Turns) -> tuple[str, Turns]:
    """The assistant's last turn, and what precedes it. `given` is from other columns, and the chat may repeat it."""
    roles = [turn["role"] for turn in chat]
    if ASSISTANT not in roles:
        raise BadChat("a chat with no turn of the assistant's")
    last = len(roles) - 1 - roles[::-1].index(ASSISTANT)
    if next(role for role in roles if role != SYSTEM) == USER:
        given = [turn for turn in given if turn["role"] == SYSTEM]
    if roles[0] == SYSTEM:
        return chat[last]["content"], [chat[0], *(turn for turn in given if turn["role"] != SYSTEM), *chat[1:last]]
    return chat[last]["content"], given + chat[:last]


def prompt_of(turns: Turns) -> str:
    if not (turns := [turn for turn in turns if turn["content"] or turn["role"] != SYSTEM]):
        return ""
    if turns[-1]["role"] in (SYSTEM, ASSISTANT):
        raise BadChat("no turn of the user's before the answer")
    if len(turns) == 1 and turns[0]["role"] == USER and not _WRITTEN_CHAT.match(turns[0]["content"]):
        return turns[0]["content"]
    return json.dumps(turns, ensure_ascii=False)


def messages_of(prompt: str) -> str | Turns:
    """The reverse of `prompt_of`."""
    return json.loads(prompt) if _WRITTEN_CHAT.match(prompt) else prompt


def normalised(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n").strip()


def _parsed(cell: str) -> Any:
    """A table saves a list as JSON, or as Python or NumPy prints it. NumPy puts no commas between the items."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell, strict=False)
    try:
        return ast.literal_eval(re.sub(r"\}\r?\n\s*\{", "}, {", cell))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise BadChat("a chat that is cut off or damaged") from None


def _turn(turn: object) -> dict[str, str]:
    own = turn if isinstance(turn, dict) else {}
    role, content = own.get("role", own.get("from")), own.get("content", own.get("value"))
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "\n".join(part.get("text") or "" for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise BadChat("a chat with a turn that is not text")
    if (role := role.strip().lower()) not in _ROLES:  # or a misspelt last turn would make an earlier one the text
        raise BadChat("a chat with a role that is not system, user, assistant or tool")
    return {"role": _ROLES[role], "content": normalised(content)}
