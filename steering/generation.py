"""Generating text. To steer it, call these inside a vector's `apply` block."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from steering.decoding import continuations
from steering.errors import InputError
from steering.model.chat import Messages
from steering.model.continuation import STILL_REASONING, answer_text, end_tokens
from steering.model.language_model import LanguageModel, require_generating
from steering.model.prompts import prompt_ids
from steering.passes.packing import Rows

log = logging.getLogger(__name__)

OnAnswer = Callable[[int, str], object]  # is given a row's index and its answer, as soon as that has ended


def generate(
    lm: LanguageModel,
    prompt: str | Messages | Sequence[int],
    *,
    template: str | None = None,
    system: str | None = None,
    max_new_tokens: int = 128,
    thinking: bool = False,
    **options: Any,
) -> str:
    """Return the model's answer, without any reasoning.

    Args:
        lm: The model.
        prompt: A text or a list of messages, which go into the template, or token ids, which are read as they are.
            A message is a dict with a `role` and a `content`.
        template: "alpaca", "none", or a file that holds {prompt}. By default, the model's chat template.
        system: A system prompt.
        max_new_tokens: The most tokens of the answer and its reasoning.
        thinking: Whether the model may reason before it answers.
        options: Go to transformers' `generate`. Decoding is greedy unless they say otherwise.
    """
    require_generating(lm)
    if isinstance(prompt, str) or not len(prompt) or isinstance(prompt[0], Mapping):
        ids = prompt_ids(lm, prompt, template, system, thinking)  # type: ignore[arg-type]
    elif all(hasattr(token, "__index__") and not getattr(token, "ndim", 0) for token in prompt):
        ids = list(map(int, prompt))  # type: ignore[arg-type]
    else:
        raise InputError("A prompt is one text, one list of messages, or one row of token ids.")
    return answer_rows(lm, [ids], max_new_tokens, **options)[0]


def answer_rows(
    lm: LanguageModel, rows: Rows, max_new_tokens: int, on_answer: OnAnswer = lambda *_: None, **options: Any
) -> list[str]:
    """Answer rows of token ids. A person reads these, so an overflow is an error and not an empty answer."""
    texts = [""] * len(rows)

    def on_end(row: int, output: list[int]) -> None:
        texts[row] = answer_text(lm, rows[row], output)
        on_answer(row, texts[row])

    outputs = continuations(lm, rows, max_new_tokens, _require_numbers, options, on_end)
    if any(lm.chat.answer_in(prompt, output) is None for prompt, output in zip(rows, outputs, strict=True)):
        log.warning(STILL_REASONING)
    return texts


def _require_numbers(_: Tensor, logits: Tensor) -> Tensor:
    if not logits.max() < math.inf:  # which NaN fails too
        raise InputError("The model's numbers overflowed. Lower the strength, or use the dtype bf16 or fp32.")
    return logits


class Streamer:
    """Serves as `generate`'s `streamer`, and gives `write` each piece of an answer once its characters are whole."""

    def __init__(self, lm: LanguageModel, write: Callable[[str], object]) -> None:
        self._lm = lm
        self._write = write
        self._written = 0  # characters
        self._prompt: list[int] | None = None
        self._tokens: list[int] = []

    def put(self, tokens: Tensor) -> None:
        if self._prompt is None:
            self._prompt = tokens.flatten().tolist()
        else:
            self._tokens += [token for token in tokens.flatten().tolist() if token not in end_tokens(self._lm)]
            self._advance(self._text(is_whole=False).rstrip("\N{REPLACEMENT CHARACTER}"))

    def end(self) -> None:
        self._advance(self._text(is_whole=True))

    def _text(self, *, is_whole: bool) -> str:
        return answer_text(self._lm, self._prompt or (), self._tokens, is_whole=is_whole)

    def _advance(self, text: str) -> None:
        if len(text) > self._written:
            self._write(text[self._written :])
            self._written = len(text)
