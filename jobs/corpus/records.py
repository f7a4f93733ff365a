"""Turns a record into an answer and the chat before it, in whichever form a fine-tuning library keeps the two.

OpenAI, TRL, LLaMA-Factory and HH-RLHF all spread one chat over some of these parts, in this order: a system prompt,
a history, a chat, a prompt, and the answer. The answer's cell may be a whole chat, which then repeats the others.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jobs.corpus import chats
from jobs.corpus.chats import ASSISTANT, SYSTEM, SYSTEM_ROLES, USER, BadChat, Turn, as_list, normalised, turns_in
from jobs.corpus.source import cell_text

CHATS = {"messages", "conversation", "conversations", "chat"}

# The keys that hold a part of a record's chat, as `columns.plain` spells them, each with the name of its part.
PARTS = {"system": "system", "system prompt": "system", "history": "history", **dict.fromkeys(sorted(CHATS), "chat")}
# These keys change what an answer means, but the model is not shown them. They are reported if there is a prompt.
UNREAD = {
    *("tools", "functions", "documents", "chat template kwargs", "context", "input", "kto tag", "label"),
    *("image", "images", "video", "videos", "audio", "audios"),
}


@dataclass(frozen=True)
class Record:
    answers: Sequence[object]  # a cell for each class
    prompt: Sequence[object]  # an instruction is followed by its input
    parts: Mapping[str, object]  # by the values of `PARTS`
    report_unread: Callable[[str], None]  # is called with each key that is not read

    def exchange(self, answer: object) -> tuple[object, list[Turn]]:
        """Return one of the `answers` as a text, with the turns before it. A plain sentence has no turns."""
        prompt_turns = self._prompt_turns()
        earlier = self._chat_turns(prompt_turns)
        if _repeats(earlier, prompt_turns):
            prompt_turns = []
        answer_chat = turns_in(answer)
        if not (answer_chat or earlier or prompt_turns):
            return answer, []
        earlier = self._history_turns() + earlier

        if answer_chat:
            answer, before_answer = _split_off_answer(answer_chat)
            has_own_prompt = _dialogue(answer_chat)[0].role == USER or _repeats(before_answer, prompt_turns)
            if has_own_prompt:
                prompt_turns = _system_turns(prompt_turns)
            if _repeats(before_answer, earlier):
                earlier = []
            prompt_turns = _joined(prompt_turns, before_answer)

        turns = _joined(earlier, prompt_turns)
        if not turns:
            return answer, []
        return answer, _joined([self._system_turn()], turns)

    def turns_to_answer(self) -> list[Turn]:
        """Return the prompt alone, up to the user's last turn."""
        cell = as_list(self.prompt[0])
        if isinstance(cell, list) and cell and all(isinstance(turn, str) for turn in cell):
            # These are the user's turns alone, and the later ones follow answers that are not there.
            return Record([], cell[:1], self.parts, self.report_unread).turns_to_answer()
        prompt_turns = self._prompt_turns()
        while prompt_turns and prompt_turns[-1].role == ASSISTANT:
            prompt_turns = prompt_turns[:-1]
        if not prompt_turns:
            return []
        earlier = self._chat_turns(prompt_turns)
        if _repeats(earlier, prompt_turns):
            earlier = []
        turns = _joined(self._history_turns() + earlier, prompt_turns)
        return _joined([self._system_turn()], turns)

    def _system_turn(self) -> Turn:
        return Turn(SYSTEM, normalised(cell_text(self.parts.get("system"))))

    def _prompt_turns(self) -> list[Turn]:
        if not self.prompt:
            return []
        request = chats.unpacked(self.prompt[0])
        if isinstance(request, dict):
            for key in sorted(UNREAD & request.keys()):
                if as_list(request[key]):
                    self.report_unread(key)
        chat = turns_in(request)
        if chat:
            ends_with_empty_answer = chat[-1].role == ASSISTANT and not chat[-1].content  # as HH-RLHF's prompts do
            return chat[:-1] if ends_with_empty_answer else chat
        if any(isinstance(cell, list | dict) and cell for cell in self.prompt):
            raise BadChat("nested values")
        paragraphs = [normalised(cell_text(cell)) for cell in self.prompt if cell != []]
        text = "\n\n".join(filter(None, paragraphs))
        return [Turn(USER, text)] if text else []

    def _chat_turns(self, prompt_turns: list[Turn]) -> list[Turn]:
        """Return the chat that stands beside the answers as their prompt, without any copy of an answer at its end."""
        chat = turns_in(self.parts.get("chat"))
        if not chat:
            return []
        if chat[-1].role != ASSISTANT:
            return chat
        if prompt_turns and not _repeats(chat, prompt_turns):  # the prompt continues the chat
            return chat
        if chat[-1].content in map(_last_text, self.answers):
            return chat[:-1]
        self.report_unread("chat")
        return []

    def _history_turns(self) -> list[Turn]:
        """Return the history, which is a chat or, as in Alpaca, a list of pairs of a question and its answer."""
        cell: Any = self.parts.get("history")
        if isinstance(cell, str) and cell.lstrip().startswith("["):
            cell = chats.parsed(cell)
        chat = turns_in(cell)
        if chat:
            return chat
        if not cell:
            return []
        pairs = [as_list(pair) for pair in cell] if isinstance(cell, list) else []
        if not pairs or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            self.report_unread("history")
            return []
        messages = []
        for question, answer in pairs:
            messages.append({"role": USER, "content": question})
            messages.append({"role": ASSISTANT, "content": answer})
        return turns_in(messages) or []


def _split_off_answer(chat: list[Turn]) -> tuple[str, list[Turn]]:
    """Return the chat's last answer, and the turns before it."""
    for index in reversed(range(len(chat))):
        if chat[index].is_answer:
            return chat[index].content, chat[:index]
    if any(turn.role == ASSISTANT for turn in chat):
        raise BadChat("a chat in which the assistant's turns are tool calls, or are marked as not for training")
    raise BadChat("a chat with no turn of the assistant's")


def _last_text(cell: object) -> str:
    chat = turns_in(cell)
    if chat:
        return chat[-1].content
    return chats.without_reasoning(normalised(cell_text(cell)))


def _repeats(chat: list[Turn], part: list[Turn]) -> bool:
    """Return whether `chat` contains the first user turn of `part`."""
    for turn in part:
        if turn.role == USER:
            return turn in chat
    return False


def _joined(first: list[Turn], second: list[Turn]) -> list[Turn]:
    """Join two parts of a chat under one system prompt, which is the second part's if it has one."""
    system = _system_turns(second) or _system_turns(first)
    return [*system, *_dialogue(first), *_dialogue(second)]


def _system_turns(turns: list[Turn]) -> list[Turn]:
    return turns[: len(turns) - len(_dialogue(turns))]


def _dialogue(turns: list[Turn]) -> list[Turn]:
    """Return the turns that follow the system prompt."""
    for index, turn in enumerate(turns):
        if turn.role not in SYSTEM_ROLES:
            return turns[index:]
    return []
