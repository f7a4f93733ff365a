"""Turns a record into an answer and the chat before it, in whichever form a fine-tuning library keeps the two.

OpenAI, TRL, LLaMA-Factory and HH-RLHF all spread one chat over some of these parts, in this order: a system prompt,
a history, a chat, a prompt, and the answer. The answer's cell may be a whole chat, which then repeats the others.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jobs.corpus import chats
from jobs.corpus.chats import ASSISTANT, INSTRUCTING, SYSTEM, USER, BadChat, Turn, as_list, normalised, turns_in
from jobs.corpus.source import cell_text

CHATS = {"messages", "conversation", "conversations", "chat"}

# The keys that are part of a record's chat, in their plain form, each with its part.
PARTS = {"system": "system", "system prompt": "system", "history": "history", **dict.fromkeys(sorted(CHATS), "chat")}
# These change what an answer means, but the model is not shown them. Beside a prompt, they are reported.
UNREAD = {
    *("tools", "functions", "documents", "chat template kwargs", "context", "input", "kto tag", "label"),
    *("image", "images", "video", "videos", "audio", "audios"),
}


@dataclass(frozen=True)
class Record:
    answers: Sequence[object]  # a cell for each class
    prompt: Sequence[object]  # an instruction is followed by its input
    parts: Mapping[str, object]  # by the values of `PARTS`
    report: Callable[[str], None]  # is told of each key that is not read

    def exchange(self, answer: object) -> tuple[object, list[Turn]]:
        """One of the `answers` as a text, and the turns before it. A plain sentence has none."""
        asked = self._asked()
        earlier = self._chat(asked)
        asked = [] if _repeats(earlier, asked) else asked
        chat = turns_in(answer)
        if not (chat or earlier or asked):
            return answer, []
        earlier = self._history() + earlier
        if chat:
            answer, before = _answer_in(chat)
            is_whole = _dialogue(chat)[0].role == USER or _repeats(before, asked)
            earlier = [] if _repeats(before, earlier) else earlier
            asked = _joined(_instructions(asked) if is_whole else asked, before)
        if not (turns := _joined(earlier, asked)):
            return answer, []
        return answer, _joined([Turn(SYSTEM, normalised(cell_text(self.parts.get("system"))))], turns)

    def turns_to_answer(self) -> list[Turn]:
        """Return the prompt alone, up to the user's last turn."""
        cell = as_list(self.prompt[0])
        if isinstance(cell, list) and cell and all(isinstance(turn, str) for turn in cell):
            # These are the user's turns alone, and the later ones follow answers that are not there.
            return Record([], cell[:1], self.parts, self.report).turns_to_answer()
        asked = self._asked()
        while asked and asked[-1].role == ASSISTANT:
            asked = asked[:-1]
        if not asked:
            return []
        system = Turn(SYSTEM, normalised(cell_text(self.parts.get("system"))))
        earlier = self._chat(asked)
        earlier = [] if _repeats(earlier, asked) else earlier
        return _joined([system], _joined(self._history() + earlier, asked))

    def _asked(self) -> list[Turn]:
        if not self.prompt:
            return []
        if isinstance(request := chats.unpacked(self.prompt[0]), dict):
            for key in sorted(UNREAD & request.keys()):
                if as_list(request[key]):
                    self.report(key)
        if chat := turns_in(request):
            return chat[:-1] if chat[-1][:2] == (ASSISTANT, "") else chat  # HH-RLHF's ends where the answer goes
        if any(isinstance(cell, list | dict) and cell for cell in self.prompt):
            raise BadChat("nested values")
        text = "\n\n".join(filter(None, (normalised(cell_text(cell)) for cell in self.prompt if cell != [])))
        return [Turn(USER, text)] if text else []

    def _chat(self, asked: list[Turn]) -> list[Turn]:
        """A chat beside the answers is their prompt, less any copy of one of them at its end."""
        chat = turns_in(self.parts.get("chat")) or []
        if not chat or chat[-1].role != ASSISTANT or (asked and not _repeats(chat, asked)):
            return chat
        if chat[-1].content in map(_last_text, self.answers):
            return chat[:-1]
        self.report("chat")
        return []

    def _history(self) -> list[Turn]:
        """Alpaca's is a list of pairs of a question and its answer."""
        cell: Any = self.parts.get("history")
        if isinstance(cell, str) and cell.lstrip().startswith("["):
            cell = chats.parsed(cell)
        if (chat := turns_in(cell)) or not cell:
            return chat or []
        pairs: list[Any] = list(map(as_list, cell)) if isinstance(cell, list) else [None]
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            self.report("history")
            return []
        turns = [
            {"role": role, "content": own} for pair in pairs for role, own in zip((USER, ASSISTANT), pair, strict=True)
        ]
        return turns_in(turns) or []


def _answer_in(chat: list[Turn]) -> tuple[str, list[Turn]]:
    """The last answer, and what precedes it."""
    for place in reversed(range(len(chat))):
        if chat[place].is_answer:
            return chat[place].content, chat[:place]
    if any(turn.role == ASSISTANT for turn in chat):
        raise BadChat("a chat in which the assistant's turns are tool calls, or are marked as not for training")
    raise BadChat("a chat with no turn of the assistant's")


def _last_text(cell: object) -> str:
    return chat[-1].content if (chat := turns_in(cell)) else chats.without_reasoning(normalised(cell_text(cell)))


def _repeats(chat: list[Turn], part: list[Turn]) -> bool:
    """Whether the chat has the user's first turn in `part`."""
    return next((turn for turn in part if turn.role == USER), None) in chat


def _joined(first: list[Turn], second: list[Turn]) -> list[Turn]:
    """A chat has one system prompt, at its start. The later part's wins."""
    system = _instructions(second) or _instructions(first)
    return [*system, *_dialogue(first), *_dialogue(second)]


def _instructions(turns: list[Turn]) -> list[Turn]:
    return turns[: len(turns) - len(_dialogue(turns))]


def _dialogue(turns: list[Turn]) -> list[Turn]:
    """What follows the system prompt."""
    return next((turns[place:] for place, turn in enumerate(turns) if turn.role not in INSTRUCTING), [])
