"""Generating text. To steer it, call these inside a vector's `apply` block."""

from collections.abc import Sequence
from typing import Any

from steering.model.continuation import continue_rows, decode
from steering.model.language_model import LanguageModel
from steering.model.prompts import prompt_ids


def generate(
    lm: LanguageModel,
    prompt: str | Sequence[int],
    *,
    template: str | None = None,
    system: str | None = None,
    max_new_tokens: int = 128,
    **options: Any,
) -> str:
    """The model's answer. A text prompt goes into the template; token ids are read as they are.

    Decoding is greedy unless `options`, which go to transformers' `generate`, say otherwise.
    """
    ids = prompt_ids(lm, prompt, template, system) if isinstance(prompt, str) else prompt
    [answer] = continue_rows(lm, [ids], max_new_tokens, **options)
    return decode(lm, answer)
