"""Continuing rows of tokens with the model's own `generate`."""

from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import torch

from steering.errors import InputError
from steering.model.architecture import context_length
from steering.model.language_model import LanguageModel

# Whatever a model's generation config prefers.
GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
CONTEXT_TOKENS = 8


def continue_rows(
    lm: LanguageModel, rows: Sequence[Sequence[int]], max_new_tokens: int, **options: Any
) -> list[list[int]]:
    """Each row's continuation, up to its end-of-text token, from one left-padded batch."""
    longest, context = max(map(len, rows)), context_length(lm.model.config)
    if context and longest + max_new_tokens > context:
        raise InputError(
            f"The prompt's {longest} tokens and {max_new_tokens} new ones pass the {context} that {lm.name} can read. "
            "Shorten the prompt, or lower --max-new-tokens."
        )
    given = options.pop("eos_token_id", None)
    ends = end_tokens(lm) if given is None else torch.as_tensor(given).flatten().tolist()
    pad = options.pop("pad_token_id", None)
    pad = next(iter(ends), lm.first_token()) if pad is None else pad  # it follows a row that a stop string has ended
    if options.get("num_return_sequences", 1) != 1:
        raise InputError("Each prompt gets one answer. Leave out num_return_sequences, and ask again for another.")
    output = lm.model.generate(
        input_ids=torch.tensor([[pad] * (longest - len(row)) + list(row) for row in rows], device=lm.device),
        attention_mask=torch.tensor([[0] * (longest - len(row)) + [1] * len(row) for row in rows], device=lm.device),
        max_new_tokens=max_new_tokens,
        pad_token_id=pad,
        eos_token_id=ends or None,
        **{**GREEDY, "tokenizer": lm.tokenizer, **options, "return_dict_in_generate": False, "num_return_sequences": 1},
    )
    return [list(takewhile(lambda token: token not in ends, row)) for row in output[:, longest:].tolist()]


def decode(lm: LanguageModel, token_ids: Sequence[int], after: Sequence[int] = ()) -> str:
    """Give `after` the prompt, since some tokenizers drop the space with which a text begins."""
    spell = partial(lm.tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    before, whole = spell(after[-CONTEXT_TOKENS:]), spell([*after[-CONTEXT_TOKENS:], *token_ids])
    return whole.removeprefix(before) if whole.startswith(before) else spell(token_ids)


def end_tokens(lm: LanguageModel) -> list[int]:
    configured = lm.model.generation_config.eos_token_id
    tokens = [*(configured if isinstance(configured, list) else [configured]), lm.tokenizer.eos_token_id]
    return sorted({token for token in tokens if token is not None})
