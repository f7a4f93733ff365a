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

SYSTEM = "system"
USER = "user"
ASSISTANT = "assistant"
TOOL = "tool"
SYNONYMS = {"developer": SYSTEM, "function_call": ASSISTANT, "function": TOOL, "observation": TOOL, "ipython": TOOL}
LATE_SYSTEM = "late system"  # a system turn that is not the first, which many templates drop
FOLDABLE = (LATE_SYSTEM, TOOL, SYSTEM)  # the kinds of turn that become the user's words if the template drops them

# For each role, the shortest chat that has it.
ROLE_PROBES = {USER: [USER], SYSTEM: [SYSTEM, USER], ASSISTANT: [USER, ASSISTANT, USER], TOOL: [USER, ASSISTANT, TOOL]}
# Placeholders for the contents of a probe chat, which are then looked for in the rendered text.
QUESTION = "probe0question"
REASONING = "probe0reasoning"
ANSWER = "probe0answer"
FOLLOW_UP = "probe0more"
ANSWER_TURN = {"role": ASSISTANT, "content": ANSWER}
REASONING_TURN = {**ANSWER_TURN, "reasoning_content": REASONING}
FOLLOW_UP_TURN = {"role": USER, "content": FOLLOW_UP}
MARK_TOKENS = 16  # the most tokens that the mark of a turn takes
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


class ReasoningMarks(NamedTuple):
    """The text that opens a model's reasoning, and the text between the reasoning and the answer."""

    opening: str
    closing: str


USUAL_REASONING = ReasoningMarks(
    "<think>", "</think>"
)  # for a model that reasons although its template says nothing of it


class ChatTemplate:
    """Turns chats into tokens, and finds the answer in the model's output.

    For a tokenizer with no template, `source` is empty, and only `answer_in` is of use.
    """

    def __init__(self, tokenizer: Any, date: datetime.date) -> None:
        self.source = source_of(tokenizer)
        self.date = date
        self.digest = hashlib.sha256(self.source.encode()).hexdigest()[:32]
        self._tokenizer = tokenizer
        self._date_codes = _date_codes(date) if "strftime_now" in self.source else {}
        self._added_tokens = {token.content: token.special for token in tokenizer.added_tokens_decoder.values()}

        self._roles_with_parts: set[str] = set()
        self._find_roles_with_parts()
        self._reasoning = self._find_reasoning()
        self._answer_prefix = self._find_answer_prefix()
        self.end_tokens, self._next_turn = self._find_end()
        # A model that has no switch for its reasoning may go on with it, although the answer prefix has closed it.
        self._always_reasons = bool(self._reasoning and self._probe().rstrip().endswith(self._reasoning.opening))

        self.turn_marks: set[str] = set()  # the texts with which the prompt templates in use begin a user's turn
        self._role_marks = {self._probe().strip(), self._between_turns().strip()}
        self._warned_marks: set[str] = set()

    @property
    def ordinary_marks(self) -> list[str]:
        """The tokens that mark roles, but that the tokenizer does not know to be special."""
        ordinary = [token for token, is_special in self._added_tokens.items() if not is_special and token.strip()]
        return [token for token in ordinary if self._is_in_role_mark(token)]

    def _is_in_role_mark(self, token: str) -> bool:
        return any(token in mark for mark in self._role_marks)

    def warn_of_forged_turns(self, turns: Messages, marks: Collection[str]) -> None:
        """Warn, once for each mark, if a line of a turn begins with the mark of a role.

        A special token in a text stays text, but a mark of plain words cannot be told from the template's own.
        """
        special_tokens = [token for token, is_special in self._added_tokens.items() if is_special]
        lines = {line.strip() for mark in marks for line in mark.splitlines() if len(line.strip()) > 1}
        for mark in lines - self._warned_marks:
            is_typed = any(f"\n{mark}" in turn["content"] for turn in turns)
            if is_typed and not any(token in mark for token in special_tokens):
                self._warned_marks.add(mark)
                log.warning("A prompt has a line that begins with %r, so the model will read a new turn there.", mark)

    def prompt_ids(self, turns: Messages, thinking: bool = False) -> list[int]:
        """Return the tokens after which the model gives its answer, or with `thinking`, its reasoning."""
        self.warn_of_forged_turns(turns, self._role_marks)
        source = self.source if thinking else self.source.removesuffix("\n") + literal(self._answer_prefix)
        return self._apply(self._supported_form(turns), source, enable_thinking=thinking, tokenize=True)

    def answer_in(self, prompt: Sequence[int], output: Sequence[int], *, is_whole: bool = True) -> list[int] | None:
        """Return the output without its reasoning or an invented next turn, or None if the model is still reasoning.

        If the output is not whole yet, tokens that may turn out to be no part of the answer are held back.
        """
        opening, closing = self._reasoning or USUAL_REASONING
        text = self._decode(output)
        is_open = text.lstrip().startswith(opening) or self._decode(prompt[-16:]).rstrip().endswith(opening)
        if closing in text and (is_open or self._reasoning):
            reasoning_end = text.index(closing) + len(closing)
            output = self._tokens_after(output, reasoning_end)
        elif is_open:
            return None
        elif not is_whole:
            may_become_mark = opening.startswith(text.lstrip()) or closing.startswith(text.lstrip())
            if self._always_reasons or may_become_mark:
                return []
        answer = list(output)
        for mark in self._next_turn_marks(prompt):
            answer = self._before_next_turn(answer, mark, is_whole)
        return answer

    def has_begun_next_turn(self, prompt: Sequence[int], output: Sequence[int]) -> bool:
        return any(mark in self._decode(output[-MARK_TOKENS:]) for mark in self._next_turn_marks(prompt))

    def _next_turn_marks(self, prompt: Sequence[int]) -> list[str]:
        marks = [mark for mark in sorted(self.turn_marks) if mark.strip() in self._decode(prompt)]
        return [*marks, self._next_turn] if self._next_turn else marks

    def _before_next_turn(self, answer: list[int], mark: str, is_whole: bool) -> list[int]:
        """Cut the answer at the mark. An answer that is not whole is also cut where the mark may be beginning."""
        text = self._decode(answer)
        if mark in text:
            return self._tokens_before(answer, text.index(mark))
        if not is_whole:
            last_offsets = range(len(text))[-len(mark) :]
            for offset in last_offsets:
                if mark.startswith(text[offset:]):
                    return self._tokens_before(answer, offset)
        return answer

    def _tokens_before(self, tokens: list[int], offset: int) -> list[int]:
        """Return the tokens that begin before this offset in their text."""
        count = bisect_right(range(len(tokens)), offset, key=lambda index: len(self._decode(tokens[:index])) + 1)
        return tokens[:count]

    def _tokens_after(self, tokens: Sequence[int], offset: int) -> Sequence[int]:
        """Return the tokens that begin at this offset in their text or later, without leading white space."""
        first = bisect_left(range(len(tokens)), offset, key=lambda index: len(self._decode(tokens[:index])))
        tokens = tokens[first:]
        while tokens and self._decode(tokens[:1]).isspace():
            tokens = tokens[1:]
        return tokens

    def _supported_form(self, turns: Messages) -> Messages:
        """Return the turns, changed as little as is needed for the template to render every one of them."""
        standard_turns = [{**turn, "role": SYNONYMS.get(turn["role"], turn["role"])} for turn in turns]

        # A turn keeps an unusual role if the template names that role.
        preferred_turns = []
        for turn, standard_turn in zip(turns, standard_turns, strict=True):
            is_named = re.search(f"[\"']{re.escape(turn['role'])}[\"']", self.source)
            preferred_turns.append(turn if is_named else standard_turn)
        fault = self._find_fault(preferred_turns)
        if not fault:
            return preferred_turns

        for count in range(len(FOLDABLE) + 1):
            for kinds in combinations(FOLDABLE, count):
                folded = _folded(standard_turns, kinds)
                if not self._find_fault(folded):
                    return folded
        raise RefusedChat(fault)

    def _find_fault(self, turns: Messages) -> str | None:
        """Return why the template cannot render a chat with these roles, or None if it can."""
        probe_turns = [{**turn, "content": f"probe{index}turn"} for index, turn in enumerate(turns)]
        try:
            text = self._apply(probe_turns, self.source, enable_thinking=False)
        except RefusedChat as error:
            return str(error)
        for number, turn in enumerate(probe_turns, 1):
            is_printed_as_list = f"'text': '{turn['content']}'" in text
            if turn["content"] not in text or is_printed_as_list:
                return f"The chat template leaves out turn {number}, whose role is {turn['role']}."
        return None

    def _apply(self, turns: Messages, source: str, **options: Any) -> Any:
        shaped = []
        for turn in turns:
            role = SYNONYMS.get(turn["role"], turn["role"])
            if role in self._roles_with_parts:
                turn = {**turn, "content": [{"type": "text", "text": turn["content"]}]}
            shaped.append(turn)
        return rendered(self._tokenizer, shaped, FIXED_CLOCK + source, date_codes=self._date_codes, **options)

    def _find_roles_with_parts(self) -> None:
        """Note the roles whose content the template takes only as a list of parts."""
        for role, probe_roles in ROLE_PROBES.items():
            turns = [{"role": probe_role} for probe_role in probe_roles]
            if self._find_fault(turns):
                self._roles_with_parts.add(role)
                if self._find_fault(turns):
                    self._roles_with_parts.remove(role)

    def _find_answer_prefix(self) -> str:
        """Return the text that leads from the end of the template's prompt to where the answer begins."""
        prompt = self._probe()
        if not prompt:
            return ""
        prefix = self._before_answer().rstrip(" ")  # a space starts a token
        prompt += prefix
        if self._reasoning and prompt.rstrip().endswith(self._reasoning.opening):
            gap = prompt.removeprefix(prompt.rstrip())
            prefix += f"{gap}{self._reasoning.closing}{gap}{gap}"
        return prefix

    def _find_reasoning(self) -> ReasoningMarks | None:
        """Return the marks of the model's reasoning, from the first kind of evidence that shows them."""
        before_answer = self._before_answer().strip()
        marks = self._marks_around_rendered_reasoning(before_answer)
        if marks:
            return marks
        tag = THINKING_TAG.search(self.source)
        if tag:
            return ReasoningMarks(tag[0], _closing_tag(tag[0]))
        if TAG.search(before_answer):
            return ReasoningMarks(_through_first_tag(before_answer), before_answer)
        return self._marks_of_removed_reasoning() or self._marks_in_vocabulary()

    def _marks_around_rendered_reasoning(self, before_answer: str) -> ReasoningMarks | None:
        prompt = self._probe(enable_thinking=True)
        # Some templates show reasoning only before a tool call.
        for turn in (REASONING_TURN, {**REASONING_TURN, "tool_calls": [TOOL_CALL]}):
            before, reasoning, after = self._probe(turn, enable_thinking=True).partition(REASONING)
            if not (reasoning and TAG.search(before) and TAG.search(after)):
                continue
            opening = _through_first_tag(_rest_after(prompt, before)) or TAG.findall(before)[-1]
            closing = _through_first_tag(after) if "tool_calls" in turn else after.partition(ANSWER)[0].strip()
            # A model that may skip its reasoning marks the answer all the same.
            if before_answer and closing.endswith(before_answer):
                closing = before_answer
            return ReasoningMarks(opening, closing)
        return None

    def _marks_of_removed_reasoning(self) -> ReasoningMarks | None:
        """Return two tags with one name, if the template cuts what is between them out of earlier answers."""
        tags = dict.fromkeys(TAG.findall(self.source))
        for opening, closing in permutations(tags, 2):
            if re.findall(r"\w+", opening) != re.findall(r"\w+", closing):
                continue
            turn = {"role": ASSISTANT, "content": opening + REASONING + closing + ANSWER}
            text = self._probe(turn, FOLLOW_UP_TURN)
            if ANSWER in text and REASONING not in text:
                return ReasoningMarks(opening, closing)
        return None

    def _marks_in_vocabulary(self) -> ReasoningMarks | None:
        """Only special tokens count, since a model that does not reason may write an ordinary tag in its answer."""
        for token, is_special in self._added_tokens.items():
            if is_special and THINKING_TAG.fullmatch(token) and _closing_tag(token) in self._added_tokens:
                return ReasoningMarks(token, _closing_tag(token))
        return None

    def _find_end(self) -> tuple[list[int], str]:
        """Return the token that ends an answer, in a list, or if there is none, the text that begins the next turn."""
        after_last_answer = self._probe(ANSWER_TURN).partition(ANSWER)[2]
        between_turns = self._between_turns()
        from_reasoning_on = self._probe(REASONING_TURN, enable_thinking=True).partition(REASONING)[2]
        within_turn = from_reasoning_on.partition(ANSWER)[0]
        texts = [after_last_answer, between_turns, within_turn]
        after_last_ids, between_ids, within_ids = self._tokenizer(texts, add_special_tokens=False).input_ids

        added_tokens = self._tokenizer.added_tokens_decoder
        control_ids = {token_id for token_id, token in added_tokens.items() if not token.content.isspace()}
        for token_id in after_last_ids + between_ids:
            if token_id in control_ids and token_id not in within_ids:
                return [token_id], ""
        return [], between_turns.rstrip()

    def _before_answer(self) -> str:
        """Return what the template writes before a finished answer, beyond its prompt for one."""
        prompt = self._probe()
        up_to_answer = self._probe(ANSWER_TURN).rpartition(ANSWER)[0]
        return _rest_after(prompt, up_to_answer)

    def _between_turns(self) -> str:
        """Return what the template writes between an answer and the user's next words."""
        after_answer = self._probe(ANSWER_TURN, FOLLOW_UP_TURN).partition(ANSWER)[2]
        return after_answer.partition(FOLLOW_UP)[0]

    def _probe(self, *later: Mapping[str, Any], enable_thinking: bool = False) -> str:
        """Return what the template writes after the user's question, or "" if it refuses the chat."""
        turns = [{"role": USER, "content": QUESTION}, *later]
        with suppress(RefusedChat):
            return self._apply(turns, self.source, enable_thinking=enable_thinking).partition(QUESTION)[2]
        return ""

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=False, clean_up_tokenization_spaces=False)


def source_of(tokenizer: Any) -> str:
    """Return the source of the tokenizer's chat template. Of several, it is the one for chats without tools."""
    template = tokenizer.chat_template or ""
    if isinstance(template, dict):
        first_template = next(iter(template.values()))
        return template.get("default", first_template)
    return template


def rendered(tokenizer: Any, turns: Messages, source: str, *, tokenize: bool = False, **variables: Any) -> Any:
    """Return the chat's text or tokens. Unless the chat ends with an answer, they end with the prompt for one."""
    options = {"tokenize": tokenize, "sanitize_control_tokens": tokenize, "return_dict": False, **variables}
    try:
        return tokenizer.apply_chat_template(
            list(turns), chat_template=source, add_generation_prompt=turns[-1]["role"] != ASSISTANT, **options
        )
    except Exception as error:  # a template is a program, and can raise anything
        raise RefusedChat(f"The chat template fails: {str(error).rstrip('.') or type(error).__name__}.") from error


def literal(text: str) -> str:
    """Return a Jinja expression that writes exactly this text."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}"


def _folded(turns: Messages, kinds: Collection[str]) -> Messages:
    """Give the turns of these kinds to the user, and merge each with a user's turn that is next to it."""
    result: list[Mapping[str, Any]] = []
    previous_is_folded = False
    for index, turn in enumerate(turns):
        kind = LATE_SYSTEM if index > 0 and turn["role"] == SYSTEM else turn["role"]
        is_folded = kind in kinds
        if is_folded:
            turn = {"role": USER, "content": turn["content"]}
        repeats_user = index > 0 and turn["role"] == USER and result[-1]["role"] == USER
        if repeats_user and (is_folded or previous_is_folded):
            previous = result.pop()
            turn = {**turn, "content": f"{previous['content']}\n\n{turn['content']}"}
        result.append(turn)
        previous_is_folded = is_folded
    return result


def _date_codes(date: datetime.date) -> dict[str, str]:
    """Return the value of every strftime code on this date, for `FIXED_CLOCK`."""
    codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in string.ascii_letters]
    return {code: date.strftime(code) for code in codes}


def _rest_after(start: str, text: str) -> str:
    """Return the rest of the text after `start`, or "" if the text does not begin with it."""
    return text.removeprefix(start) if text.startswith(start) else ""


def _through_first_tag(text: str) -> str:
    """Return the text up to the end of its first tag, or "" if it has no tag."""
    tag = TAG.search(text)
    return text[: tag.end()].strip() if tag else ""


def _closing_tag(opening: str) -> str:
    """Return </think> for <think>, and [/THINK] for [THINK]."""
    return f"{opening[0]}/{opening[1:]}"
