"""Labelled sentences on their way into a model."""

import logging
import reprlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from steering.model.architecture import context_length
from steering.model.chat import Messages, RefusedChat
from steering.model.language_model import LanguageModel
from steering.model.prompts import prompt_ids

log = logging.getLogger(__name__)

LONGEST_PROMPT = 16_384  # tokens. Every step reads the prompt again, so a longer row would take hours on a CPU
ROWS_PER_CHUNK = 1024  # how many rows the tokenizer gets at a time

OptionalPrompt = str | Messages | None
Labelled = tuple[str, str] | tuple[str, str, OptionalPrompt]  # a text, its label, and what it answers


class Sentence(NamedTuple):
    id: str
    text: str
    label: str
    token_ids: list[int]
    start_ids: tuple[int, ...] = ()  # what the model reads first: the start context, or the sentence's prompt
    # How many of `start_ids` are the prompt. The rest are the start context, or what precedes it in a long text.
    prompt_tokens: int = 0

    def as_stored(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if name != "prompt_tokens"}


def tokenised(
    lm: LanguageModel, rows: Iterable[Sequence[Any]], start_ids: Sequence[int], longest_prompt: float = LONGEST_PROMPT
) -> Iterator[Sentence]:
    """Yield a sentence for each row, skipping the rows that the model cannot read whole.

    A row has an id, a text and a label. A prompt may follow, and then the words that come before the text.
    """
    longest_sentence = lm.max_sentence_tokens(start_ids)
    context = context_length(lm.model.config) or sys.maxsize
    start_ids = tuple(start_ids)
    for (key, text, label, prompt, _), before_ids, token_ids in _encoded_rows(lm, rows):
        try:
            start = start_context(lm, prompt, start_ids, longest_prompt)
        except RefusedChat as fault:
            log.warning("Skipped row %s, %s. %s", key, reprlib.repr(text), fault)
            continue
        limit = min(longest_sentence, context - len(start))
        if not 0 < len(token_ids) <= limit:
            log.warning("Skipped %s: it has %d tokens, not 1 to %d.", reprlib.repr(text), len(token_ids), limit)
            continue
        prompt_tokens = len(start) if prompt else 0
        if len(start) + len(before_ids) + len(token_ids) <= context:
            start = (*start, *before_ids)
        yield Sentence(key, text, label, token_ids, start, prompt_tokens)


def _encoded_rows(lm: LanguageModel, rows: Iterable[Sequence[Any]]) -> Iterator[tuple[list[Any], list[int], list[int]]]:
    """Yield each row, padded to five items, with the tokens of the words before its text and of the text."""
    padded_rows = ([*row, "", ""][:5] for row in rows)
    while True:
        chunk = list(islice(padded_rows, ROWS_PER_CHUNK))
        if not chunk:
            return
        pairs = [(before or "", text) for _, text, _, _, before in chunk]
        for row, (before_ids, token_ids) in zip(chunk, continuations(lm, pairs), strict=True):
            yield row, before_ids, token_ids


def continuations(lm: LanguageModel, pairs: Sequence[tuple[str, str]]) -> list[tuple[list[int], list[int]]]:
    """Tokenise each pair of some words and the text that continues them. A token that spans both is the text's."""
    prefix_ids = iter(lm.encode([prefix for prefix, _ in pairs if prefix]))
    joined_ids = lm.encode([prefix + text for prefix, text in pairs])
    split_ids = []
    for (prefix, _), ids in zip(pairs, joined_ids, strict=True):
        boundary = _common_prefix_length(ids, next(prefix_ids)) if prefix else 0
        split_ids.append((ids[:boundary], ids[boundary:]))
    return split_ids


def _common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    length = 0
    for token, other_token in zip(first, second, strict=False):
        if token != other_token:
            break
        length += 1
    return length


def start_context(
    lm: LanguageModel, prompt: OptionalPrompt, start_ids: Sequence[int], longest: float = LONGEST_PROMPT
) -> tuple[int, ...]:
    """Return the tokens before an answer. With no chat template, the prompt is a line after the start context."""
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
    """Yield each row with its index in the input as its id."""
    for index, (text, label, *prompt) in enumerate(rows):
        plain_label = label.item() if hasattr(label, "item") else label  # tensors hash by identity
        yield str(index), text, plain_label, *prompt
