"""Labelled sentences on their way into a model."""

import logging
import reprlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, takewhile
from operator import eq
from typing import Any, NamedTuple

from steering.model.architecture import context_length
from steering.model.chat import Messages, RefusedChat
from steering.model.language_model import LanguageModel
from steering.model.prompts import prompt_ids

log = logging.getLogger(__name__)

LONGEST_PROMPT = 16_384  # tokens. Every step reads the prompt again, so one row of more would take hours on a CPU

Prompt = str | Messages | None
Labelled = tuple[str, str] | tuple[str, str, Prompt]  # a text, its label, and what it answers


class Sentence(NamedTuple):
    id: str
    text: str
    label: str
    token_ids: list[int]
    start_ids: tuple[int, ...] = ()  # what the model reads first: the start context, or the sentence's prompt
    prompt_tokens: int = 0  # of those. Any others are the start context, or the words before a sentence of a long text

    def as_stored(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if name != "prompt_tokens"}


def tokenised(
    lm: LanguageModel, rows: Iterable[Sequence[Any]], start_ids: Sequence[int], longest_prompt: float = LONGEST_PROMPT
) -> Iterator[Sentence]:
    """From id, text, label, any prompt, and any words before the text. What the model cannot read whole is skipped."""
    stream, longest = ([*row, "", ""][:5] for row in rows), lm.max_sentence_tokens(start_ids)
    context, start_ids = context_length(lm.model.config) or sys.maxsize, tuple(start_ids)
    while chunk := list(islice(stream, 1024)):
        encoded = continuations(lm, [(before or "", text) for _, text, _, _, before in chunk])
        for (key, text, label, prompt, _), (before_ids, token_ids) in zip(chunk, encoded, strict=True):
            try:
                start = start_of(lm, prompt, start_ids, longest_prompt)
            except RefusedChat as fault:
                log.warning("Skipped row %s, %s. %s", key, reprlib.repr(text), fault)
                continue
            most = min(longest, context - len(start))
            if 0 < len(token_ids) <= most:
                has_room = len(start) + len(before_ids) + len(token_ids) <= context
                yield Sentence(key, text, label, token_ids, (*start, *before_ids * has_room), len(start) * bool(prompt))
            else:
                log.warning("Skipped %s: it has %d tokens, not 1 to %d.", reprlib.repr(text), len(token_ids), most)


def continuations(lm: LanguageModel, pairs: Sequence[tuple[str, str]]) -> list[tuple[list[int], list[int]]]:
    """The tokens of some words and of the text that goes on from them. A token that spans both is the text's."""
    alone, found = iter(lm.encode([before for before, _ in pairs if before])), []
    for (before, _), ids in zip(pairs, lm.encode([before + text for before, text in pairs]), strict=True):
        shared = sum(takewhile(bool, map(eq, ids, next(alone)))) if before else 0
        found.append((ids[:shared], ids[shared:]))
    return found


def start_of(
    lm: LanguageModel, prompt: Prompt, start_ids: Sequence[int], longest: float = LONGEST_PROMPT
) -> tuple[int, ...]:
    """The tokens before an answer. With no chat template, the prompt is a line after the start context."""
    if not prompt:
        return tuple(start_ids)
    if lm.chat.source:
        ids = prompt_ids(lm, prompt)
    else:
        text = prompt if isinstance(prompt, str) else "\n\n".join(turn["content"] for turn in prompt)
        ids = [*start_ids, *lm.encode([f"{text}\n"])[0]]
    if len(ids) > longest:
        raise RefusedChat(f"The prompt has {len(ids):,} tokens, and the limit is {longest:,}. Shorten it.")
    return tuple(ids)


def numbered(rows: Iterable[Labelled]) -> Iterator[tuple[Any, ...]]:
    """Give each its place in the input as an id."""
    for place, (text, label, *prompt) in enumerate(rows):
        yield str(place), text, label.item() if hasattr(label, "item") else label, *prompt  # tensors hash by identity
