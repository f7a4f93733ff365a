"""A model's chat template. Its habits are learnt by rendering probe chats, so no model is known by name.

The probes tell which form of content and which roles get through, where an answer begins, how reasoning opens and
closes, and what ends a turn. transformers renders and tokenises, and keeps control tokens in users' text as text.
"""

import datetime
import hashlib
import json
import logging
import re
import string
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import combinations, permutations
from typing import Any, NamedTuple

from steering.errors import InputError

log = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, Any]]  # each has a role and a content

SYSTEM, USER, ASSISTANT, TOOL = "system", "user", "assistant", "tool"
SYNONYMS = {"developer": SYSTEM, "function_call": ASSISTANT, "function": TOOL, "observation": TOOL, "ipython": TOOL}
LATE_SYSTEM = "late system"  # a system turn that is not the first, which many templates drop
FOLDABLE = (LATE_SYSTEM, TOOL, SYSTEM)

# For each role, the shortest chat that has it.
ROLE_PROBES = {USER: [USER], SYSTEM: [SYSTEM, USER], ASSISTANT: [USER, ASSISTANT, USER], TOOL: [USER, ASSISTANT, TOOL]}
QUESTION, REASONING, ANSWER, FOLLOW_UP = "probe0question", "probe0reasoning", "probe0answer", "probe0more"
ANSWERED = {"role": ASSISTANT, "content": ANSWER}
REASONED = {**ANSWERED, "reasoning_content": REASONING}
ASKED_AGAIN = {"role": USER, "content": FOLLOW_UP}
MARK_TOKENS = 16  # the most that the mark of a turn takes
TOOL_CALL = {"type": "function", "function": {"name": "probe", "arguments": {}}}
TAG = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")
THINKING_TAG = re.compile(r"<(\w+:)?(think|thinking|thought|reasoning)>|\[THINK\]")

# transformers' own strftime_now reads the clock, and a template cannot be given a function.
FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}{% for code, value in date_codes.items() %}"
    "{% set date.text = date.text.replace(code, value) %}{% endfor %}{{ date.text }}{% endmacro %}\n"
)


class RefusedChat(InputError):
    """The template cannot carry this chat, or it is too long."""


class Marks(NamedTuple):
    """What opens a model's reasoning, and what comes between that and the answer."""

    opening: str
    closing: str


USUAL_REASONING = Marks("<think>", "</think>")  # for a model that reasons although its template says nothing of it


class ChatTemplate:
    """For a tokenizer with no template, `source` is empty, and only `answer_in` is of use."""

    def __init__(self, tokenizer: Any, date: datetime.date) -> None:
        self.source, self.date, self._tokenizer = source_of(tokenizer), date, tokenizer
        self.digest = hashlib.sha256(self.source.encode()).hexdigest()[:32]
        codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in string.ascii_letters]
        self._date_codes = {code: date.strftime(code) for code in codes} if "strftime_now" in self.source else {}

        self._added_tokens = {token.content: token.special for token in tokenizer.added_tokens_decoder.values()}
        self._roles_with_parts: set[str] = set()
        self._learn_content()
        self._reasoning = self._find_reasoning()
        self._lead = self._find_lead()
        self.end_tokens, self._next_turn = self._find_end()
        # A model that has no switch for its reasoning may go on with it, although the lead has closed it.
        self._always_reasons = bool(self._reasoning and self._probe().rstrip().endswith(self._reasoning.opening))
        self.turn_marks: set[str] = set()  # with which the prompt templates in use begin a user's turn
        between = self._probe(ANSWERED, ASKED_AGAIN).partition(ANSWER)[2].split(FOLLOW_UP)[0]
        self._role_marks = {mark.strip() for mark in (self._probe(), between)}
        self._forgeries: set[str] = set()  # that have been warned of

    @property
    def ordinary_marks(self) -> list[str]:
        """The tokens that mark roles, but that the tokenizer does not know to be special."""
        ordinary = [token for token, is_special in self._added_tokens.items() if not is_special and token.strip()]
        return [token for token in ordinary if any(token in mark for mark in self._role_marks)]

    def warn_of_forged_turns(self, turns: Messages, marks: Collection[str]) -> None:
        """A special token in a text stays text. A mark that is plain words cannot be told from the template's own."""
        specials = [token for token, is_special in self._added_tokens.items() if is_special]
        lines = {line.strip() for mark in marks for line in mark.splitlines() if len(line.strip()) > 1}
        for mark in lines - self._forgeries:
            is_typed = any(f"\n{mark}" in turn["content"] for turn in turns)
            if is_typed and not any(token in mark for token in specials):
                self._forgeries.add(mark)
                log.warning("A prompt has a line that begins with %r, so the model will read a new turn there.", mark)

    def prompt_ids(self, turns: Messages, thinking: bool = False) -> list[int]:
        """The tokens after which the model gives its answer, or with `thinking`, its reasoning."""
        self.warn_of_forged_turns(turns, self._role_marks)
        source = self.source if thinking else self.source.removesuffix("\n") + literal(self._lead)
        return self._apply(self._carried(turns), source, enable_thinking=thinking, tokenize=True)

    def answer_in(self, prompt: Sequence[int], output: Sequence[int], *, is_whole: bool = True) -> list[int] | None:
        """The output without its reasoning or an invented next turn. None if the model is still reasoning.

        Of an output that is not whole yet, it holds back what may turn out to be no part of the answer.
        """
        opening, closing = self._reasoning or USUAL_REASONING
        text = self._spell(output)
        is_open = text.lstrip().startswith(opening) or self._spell(prompt[-16:]).rstrip().endswith(opening)
        if closing in text and (is_open or self._reasoning):
            end = text.index(closing) + len(closing)
            output = output[bisect_left(range(len(output)), end, key=lambda count: len(self._spell(output[:count]))) :]
            while output and self._spell(output[:1]).isspace():
                output = output[1:]
        elif is_open:
            return None
        elif not is_whole and (self._always_reasons or any(m.startswith(text.lstrip()) for m in (opening, closing))):
            return []
        answer = list(output)
        for mark in self._next_turn_marks(prompt):
            answer = self._before_next_turn(answer, mark, is_whole)
        return answer

    def has_begun_next_turn(self, prompt: Sequence[int], output: Sequence[int]) -> bool:
        return any(mark in self._spell(output[-MARK_TOKENS:]) for mark in self._next_turn_marks(prompt))

    def _next_turn_marks(self, prompt: Sequence[int]) -> list[str]:
        marks = [mark for mark in sorted(self.turn_marks) if mark.strip() in self._spell(prompt)]
        return [*marks, self._next_turn] if self._next_turn else marks

    def _before_next_turn(self, answer: list[int], mark: str, is_whole: bool) -> list[int]:
        text = self._spell(answer)
        begun = () if is_whole else (at for at in range(len(text))[-len(mark) :] if mark.startswith(text[at:]))
        if (at := text.index(mark) if mark in text else next(iter(begun), None)) is None:
            return answer
        return answer[: bisect_right(range(len(answer)), at, key=lambda count: len(self._spell(answer[:count])) + 1)]

    def _carried(self, turns: Messages) -> Messages:
        """The turns in the nearest form in which every one reaches the model."""
        usual = [{**turn, "role": SYNONYMS.get(turn["role"], turn["role"])} for turn in turns]
        is_named = {turn["role"]: re.search(f"[\"']{re.escape(turn['role'])}[\"']", self.source) for turn in turns}
        named = [own if is_named[own["role"]] else other for own, other in zip(turns, usual, strict=True)]
        if not (fault := self._fault(named)):
            return named
        for kinds in (kinds for count in range(len(FOLDABLE) + 1) for kinds in combinations(FOLDABLE, count)):
            if not self._fault(folded := _folded(usual, kinds)):
                return folded
        raise RefusedChat(fault)

    def _fault(self, turns: Messages) -> str | None:
        """Renders a chat of the same shape, with a mark for each turn's content."""
        marked = [{**turn, "content": f"probe{place}turn"} for place, turn in enumerate(turns)]
        try:
            text = self._apply(marked, self.source, enable_thinking=False)
        except RefusedChat as error:
            return str(error)
        for place, turn in enumerate(marked, 1):
            if turn["content"] not in text or f"'text': '{turn['content']}'" in text:  # a list, as Python prints it
                return f"The chat template leaves out turn {place}, whose role is {turn['role']}."
        return None

    def _apply(self, turns: Messages, source: str, **options: Any) -> Any:
        shaped = [
            {**turn, "content": [{"type": "text", "text": turn["content"]}]}
            if SYNONYMS.get(turn["role"], turn["role"]) in self._roles_with_parts
            else turn
            for turn in turns
        ]
        return rendered(self._tokenizer, shaped, FIXED_CLOCK + source, date_codes=self._date_codes, **options)

    def _learn_content(self) -> None:
        """Some templates take a turn's content only as a list of parts."""
        for role, roles in ROLE_PROBES.items():
            turns = [{"role": own} for own in roles]
            if self._fault(turns):
                self._roles_with_parts.add(role)
                if self._fault(turns):
                    self._roles_with_parts.remove(role)

    def _find_lead(self) -> str:
        """What takes the model from where the template leaves it to where its answer begins."""
        prompt, before_answer = self._probe(), self._probe(ANSWERED).rpartition(ANSWER)[0]
        if not prompt:
            return ""
        lead = _after(prompt, before_answer).rstrip(" ")  # a space starts a token
        prompt += lead
        if self._reasoning and prompt.rstrip().endswith(self._reasoning.opening):
            gap = prompt.removeprefix(prompt.rstrip())
            lead += f"{gap}{self._reasoning.closing}{gap}{gap}"
        return lead

    def _find_reasoning(self) -> Marks | None:
        prompt = self._probe(enable_thinking=True)
        before_answer = _after(self._probe(), self._probe(ANSWERED).rpartition(ANSWER)[0]).strip()
        # Some templates show reasoning only before a tool call.
        for turn in (REASONED, {**REASONED, "tool_calls": [TOOL_CALL]}):
            before, found, after = self._probe(turn, enable_thinking=True).partition(REASONING)
            if found and TAG.search(before) and TAG.search(after):
                closing = _first_tag(after) if "tool_calls" in turn else after.partition(ANSWER)[0].strip()
                # A model that may skip its reasoning marks the answer all the same.
                closing = before_answer if before_answer and closing.endswith(before_answer) else closing
                return Marks(_first_tag(_after(prompt, before)) or TAG.findall(before)[-1], closing)
        if tag := THINKING_TAG.search(self.source):
            return Marks(tag[0], f"{tag[0][0]}/{tag[0][1:]}")
        if TAG.search(before_answer):
            return Marks(_first_tag(before_answer), before_answer)
        # Others only cut it out of earlier answers, from between two tags with one name.
        for opening, closing in permutations(dict.fromkeys(TAG.findall(self.source)), 2):
            if re.findall(r"\w+", opening) == re.findall(r"\w+", closing):
                shown = self._probe({"role": ASSISTANT, "content": opening + REASONING + closing + ANSWER}, ASKED_AGAIN)
                if ANSWER in shown and REASONING not in shown:
                    return Marks(opening, closing)
        for token in self._added_tokens:
            if THINKING_TAG.fullmatch(token) and (closing := f"{token[0]}/{token[1:]}") in self._added_tokens:
                return Marks(token, closing)
        return None

    def _find_end(self) -> tuple[list[int], str]:
        """The token that follows an answer, or where there is none, the text that begins the next turn."""
        after_last = self._probe(ANSWERED).partition(ANSWER)[2]
        between = self._probe(ANSWERED, ASKED_AGAIN).partition(ANSWER)[2].split(FOLLOW_UP)[0]
        controls = {token for token, own in self._tokenizer.added_tokens_decoder.items() if not own.content.isspace()}
        midway = self._probe(REASONED, enable_thinking=True).partition(REASONING)[2].partition(ANSWER)[0]
        last, earlier, inner = self._tokenizer([after_last, between, midway], add_special_tokens=False).input_ids
        ends = [token for token in last + earlier if token in controls and token not in inner][:1]
        return ends, "" if ends else between.rstrip()

    def _probe(self, *later: Mapping[str, Any], enable_thinking: bool = False) -> str:
        """What the template writes after the user's question. Empty if it refuses the chat."""
        turns = [{"role": USER, "content": QUESTION}, *later]
        with suppress(RefusedChat):
            return self._apply(turns, self.source, enable_thinking=enable_thinking).partition(QUESTION)[2]
        return ""

    def _spell(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=False, clean_up_tokenization_spaces=False)


def source_of(tokenizer: Any) -> str:
    """Of several templates, the one for chats without tools."""
    found = tokenizer.chat_template or ""
    return found.get("default", next(iter(found.values()))) if isinstance(found, dict) else found


def rendered(tokenizer: Any, turns: Messages, source: str, *, tokenize: bool = False, **variables: Any) -> Any:
    """The chat's text or tokens. Unless it ends with an answer, it ends with the prompt for one."""
    options = {"tokenize": tokenize, "sanitize_control_tokens": tokenize, "return_dict": False, **variables}
    try:
        return tokenizer.apply_chat_template(
            list(turns), chat_template=source, add_generation_prompt=turns[-1]["role"] != ASSISTANT, **options
        )
    except Exception as error:  # a template is a program, and can raise anything
        raise RefusedChat(f"The chat template fails: {str(error).rstrip('.') or type(error).__name__}.") from error


def literal(text: str) -> str:
    """The text as a piece of a template."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}"


def _folded(turns: Messages, kinds: Collection[str]) -> Messages:
    """The turns of these kinds become the user's words, and join a turn of the user's that is next to them."""
    result: list[Mapping[str, Any]] = []
    was_folded = False
    for place, turn in enumerate(turns):
        is_folded = (LATE_SYSTEM if place and turn["role"] == SYSTEM else turn["role"]) in kinds
        own = {"role": USER, "content": turn["content"]} if is_folded else turn
        if (is_folded or was_folded) and place and own["role"] == result[-1]["role"] == USER:
            own = {**own, "content": f"{result.pop()['content']}\n\n{own['content']}"}
        result.append(own)
        was_folded = is_folded
    return result


def _after(start: str, text: str) -> str:
    """The rest of a text that has this start. Empty for any other."""
    return text.removeprefix(start) if text.startswith(start) else ""


def _first_tag(text: str) -> str:
    """The text up to the end of its first tag."""
    return text[: tag.end()].strip() if (tag := TAG.search(text)) else ""
