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
CONTEXT_TOKENS = 8  # how many of the prompt's last tokens are decoded along with a continuation
STILL_REASONING = "The model was still reasoning when its tokens ran out, and gave no answer. Raise --max-new-tokens."


def continue_rows(
    lm: LanguageModel, rows: Sequence[Sequence[int]], max_new_tokens: int, **options: Any
) -> list[list[int]]:
    """Return each row's continuation, up to its end-of-text token. The rows run as one left-padded batch."""
    longest = max(map(len, rows))
    require_room(lm, longest, max_new_tokens)
    eos_option = options.pop("eos_token_id", None)
    end_ids = end_tokens(lm) if eos_option is None else torch.as_tensor(eos_option).flatten().tolist()
    pad_id = options.pop("pad_token_id", None)
    if pad_id is None:  # padding also follows a row that a stop string has ended, so an end token suits best
        pad_id = end_ids[0] if end_ids else lm.first_token()
    if options.get("num_return_sequences", 1) != 1:
        raise InputError("Each prompt gets one answer. Leave out num_return_sequences, and ask again for another.")

    ignored_settings = lm.model.generation_config.to_diff_dict().keys() - CONFIGURABLE - NOT_SETTINGS
    options = {
        **dict.fromkeys(ignored_settings, None),
        **GREEDY,
        "tokenizer": lm.tokenizer,
        **options,
        "return_dict_in_generate": False,
        "num_return_sequences": 1,
    }
    input_ids = [[pad_id] * (longest - len(row)) + list(row) for row in rows]
    attention_mask = [[0] * (longest - len(row)) + [1] * len(row) for row in rows]
    with lm.model.get_output_embeddings().register_forward_pre_hook(_contiguous):
        output = lm.model.generate(
            input_ids=torch.tensor(input_ids, device=lm.device),
            attention_mask=torch.tensor(attention_mask, device=lm.device),
            max_new_tokens=max_new_tokens,
            pad_token_id=pad_id,
            eos_token_id=end_ids or None,
            **options,
        )
    new_rows = output[:, longest:].tolist()
    return [list(takewhile(lambda token: token not in end_ids, row)) for row in new_rows]


def _contiguous(_: Any, args: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    """The head gets a slice of each row. Unless that is made contiguous, torch copies a frozen head for every row."""
    return tuple(arg.contiguous() for arg in args)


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
    """Return the tokens' text. Pass the prompt as `after`, since some tokenizers drop a text's leading space."""
    text_of = partial(lm.tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    context = after[-CONTEXT_TOKENS:]
    context_text = text_of(context)
    whole_text = text_of([*context, *token_ids])
    if whole_text.startswith(context_text):
        return whole_text.removeprefix(context_text)
    return text_of(token_ids)


def answer_text(lm: LanguageModel, prompt: Sequence[int], output: Sequence[int], *, is_whole: bool = True) -> str:
    """Return the text that a reader or a judge gets of the model's output: the answer, without any reasoning."""
    answer = lm.chat.answer_in(prompt, output, is_whole=is_whole) or []
    follows_prompt = answer == list(output[: len(answer)])
    if follows_prompt:
        return decode(lm, answer, after=prompt)
    return decode(lm, answer).lstrip()


def end_tokens(lm: LanguageModel) -> list[int]:
    configured = lm.model.generation_config.eos_token_id
    configured_ids = configured if isinstance(configured, list) else [configured]
    tokens = [*configured_ids, lm.tokenizer.eos_token_id, *lm.chat.end_tokens]
    return sorted({token for token in tokens if token is not None})
