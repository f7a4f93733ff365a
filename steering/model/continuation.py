"""Continuing rows of tokens with the model's own `generate`."""

from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import torch

from steering.errors import InputError
from steering.model.architecture import context_length
from steering.model.language_model import LanguageModel

GREEDY = {"do_sample": False, "num_beams": 1}
# A model's generation config counts only for these. The rest could choose another way of decoding.
CONFIGURABLE = {"temperature", "top_k", "top_p", "min_p", "stop_strings", "use_cache", "bos_token_id"}
NOT_SETTINGS = {"transformers_version", "_from_model_config", "eos_token_id", "pad_token_id", "max_new_tokens"}
CONTEXT_TOKENS = 8
STILL_REASONING = "The model was still reasoning when its tokens ran out, and gave no answer. Raise --max-new-tokens."


def continue_rows(
    lm: LanguageModel, rows: Sequence[Sequence[int]], max_new_tokens: int, **options: Any
) -> list[list[int]]:
    """Each row's continuation, up to its end-of-text token, from one left-padded batch."""
    longest = max(map(len, rows))
    require_room(lm, longest, max_new_tokens)
    given = options.pop("eos_token_id", None)
    ends = end_tokens(lm) if given is None else torch.as_tensor(given).flatten().tolist()
    pad = options.pop("pad_token_id", None)
    pad = next(iter(ends), lm.first_token()) if pad is None else pad  # it follows a row that a stop string has ended
    if options.get("num_return_sequences", 1) != 1:
        raise InputError("Each prompt gets one answer. Leave out num_return_sequences, and ask again for another.")
    unset = dict.fromkeys(lm.model.generation_config.to_diff_dict().keys() - CONFIGURABLE - NOT_SETTINGS)
    options = {**unset, **GREEDY, "tokenizer": lm.tokenizer, **options}
    output = lm.model.generate(
        input_ids=torch.tensor([[pad] * (longest - len(row)) + list(row) for row in rows], device=lm.device),
        attention_mask=torch.tensor([[0] * (longest - len(row)) + [1] * len(row) for row in rows], device=lm.device),
        max_new_tokens=max_new_tokens,
        pad_token_id=pad,
        eos_token_id=ends or None,
        **{**options, "return_dict_in_generate": False, "num_return_sequences": 1},
    )
    return [list(takewhile(lambda token: token not in ends, row)) for row in output[:, longest:].tolist()]


def has_room(lm: LanguageModel, prompt_tokens: int, max_new_tokens: int) -> bool:
    context = context_length(lm.model.config)
    return not context or prompt_tokens + max_new_tokens <= context


def require_room(lm: LanguageModel, prompt_tokens: int, max_new_tokens: int) -> None:
    if not has_room(lm, prompt_tokens, max_new_tokens):
        raise InputError(
            f"The prompt's {prompt_tokens} tokens and {max_new_tokens} new ones pass the "
            f"{context_length(lm.model.config)} that {lm.name} can read. Shorten the prompt, or lower --max-new-tokens."
        )


def decode(lm: LanguageModel, token_ids: Sequence[int], after: Sequence[int] = ()) -> str:
    """Give `after` the prompt, since some tokenizers drop the space with which a text begins."""
    spell = partial(lm.tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    before, whole = spell(after[-CONTEXT_TOKENS:]), spell([*after[-CONTEXT_TOKENS:], *token_ids])
    return whole.removeprefix(before) if whole.startswith(before) else spell(token_ids)


def answer_text(lm: LanguageModel, prompt: Sequence[int], output: Sequence[int], *, is_whole: bool = True) -> str:
    """What a reader or a judge gets of the model's output: the answer, without any reasoning."""
    answer = lm.chat.answer_in(prompt, output, is_whole=is_whole) or []
    return decode(lm, answer, after=prompt) if answer == list(output[: len(answer)]) else decode(lm, answer).lstrip()


def end_tokens(lm: LanguageModel) -> list[int]:
    configured = lm.model.generation_config.eos_token_id
    tokens = [*(configured if isinstance(configured, list) else [configured]), lm.tokenizer.eos_token_id]
    tokens += lm.chat.end_tokens
    return sorted({token for token in tokens if token is not None})
