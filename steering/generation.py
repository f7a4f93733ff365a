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
    """The model's answer.

    Args:
        lm: The model.
        prompt: A text, which goes into the template, or token ids, which are read as they are.
        template: "alpaca", "none", or a file that holds {prompt}. By default, the model's chat template.
        system: A system prompt.
        max_new_tokens: The most tokens of the answer.
        options: Go to transformers' `generate`. Decoding is greedy unless they say otherwise.
    """
    ids = prompt_ids(lm, prompt, template, system) if isinstance(prompt, str) else prompt
    [answer] = continue_rows(lm, [ids], max_new_tokens, **options)
    return decode(lm, answer)
