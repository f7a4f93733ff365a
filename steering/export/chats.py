"""Chats in which the model samples its own answers, to fit an adapter on and to measure it.

A server's requests can be about anything, so the prompts vary in subject, language and form, and so do the chats.
"""

import tomllib
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from steering.model.architecture import context_length
from steering.model.chat import ASSISTANT, SYSTEM, USER, Messages
from steering.model.continuation import answer_text, end_tokens
from steering.model.language_model import LanguageModel
from steering.model.prompts import prompt_ids
from steering.passes.answers import gumbel_noise, sampling
from steering.passes.batching import decoding_batcher
from steering.passes.decoder import Decoder
from steering.progress import WRITTEN_TOKEN, WorkMeter

SHORT_TOKENS = 48
LONG_TOKENS = 256
HELD_OUT_ONE_IN = 4
TEMPERATURE = 0.8
TOP_K = 50


class Chat(NamedTuple):
    ids: list[int]  # up to the end of the last answer
    prompt_tokens: int
    is_long: bool


def steered_chats(lm: LanguageModel, layers: Sequence[int], vectors: Tensor) -> tuple[list[Chat], list[Chat]]:
    """Return the chats to fit the adapter on and the held-out chats to measure it on. They share no prompt."""
    texts = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    meter = WorkMeter()
    answered = partial(_answered, lm, Decoder(lm, meter=meter), layers, vectors)
    most_tokens = SHORT_TOKENS * (len(texts["first"]) + len(texts["later"])) + LONG_TOKENS * len(texts["long"])
    with meter.showing("Sampling", most_tokens * WRITTEN_TOKEN):
        first_chats = answered([[_turn(USER, text)] for text in texts["first"]])
        later_chats = answered(_follow_ups(lm, texts, first_chats))
        long_chats = answered([[_turn(USER, text)] for text in texts["long"]], is_long=True)

    # A later chat has the index of the chat that it continues, so both are on the same side of the split.
    fitting = []
    held_out = []
    for chats in (first_chats, later_chats, long_chats):
        for index, chat in enumerate(chats):
            if index % HELD_OUT_ONE_IN == 0:
                held_out.append(chat)
            else:
                fitting.append(chat)
    return fitting, held_out


def _follow_ups(lm: LanguageModel, texts: Mapping[str, list[str]], first_chats: Sequence[Chat]) -> list[Messages]:
    """Return the first chats with a system prompt before them and a second question after them."""
    answers = [answer_text(lm, chat.ids[: chat.prompt_tokens], chat.ids[chat.prompt_tokens :]) for chat in first_chats]
    return [
        [_turn(SYSTEM, system), _turn(USER, question), _turn(ASSISTANT, answer), _turn(USER, follow_up)]
        for system, question, answer, follow_up in zip(cycle(texts["system"]), texts["first"], answers, texts["later"])
    ]


def _turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _answered(
    lm: LanguageModel,
    decoder: Decoder,
    layers: Sequence[int],
    vectors: Tensor,
    chats: Sequence[Messages],
    *,
    is_long: bool = False,
) -> list[Chat]:
    """Sample a steered answer to each chat.

    A long answer may not end early. The prompt and the answer are each cut to half of the model's context.
    """
    half_context = (context_length(lm.model.config) or 4 * LONG_TOKENS) // 2
    new_tokens = min(LONG_TOKENS if is_long else SHORT_TOKENS, half_context)
    barred_ids = torch.tensor(end_tokens(lm) if is_long else [], dtype=torch.long, device=lm.device)

    def answer_batch(prompts: list[list[int]]) -> list[Chat]:
        noise = torch.stack([gumbel_noise((new_tokens, TOP_K), str(prompt)) for prompt in prompts])
        sample = sampling(TEMPERATURE * noise)
        answers = decoder.answers(
            prompts,
            layers,
            vectors.expand(len(prompts), -1, -1),
            new_tokens,
            choose=lambda rows, lengths, logits: sample(rows, lengths, logits.index_fill(1, barred_ids, -torch.inf)),
        )
        return [Chat(prompt + answer, len(prompt), is_long) for prompt, answer in zip(prompts, answers, strict=True)]

    all_prompts = [prompt_ids(lm, chat)[-half_context:] for chat in chats]
    batcher = decoding_batcher(lm, all_prompts, lambda prompt: len(prompt) + new_tokens)
    return [chat for batch in batcher.map(answer_batch) for chat in batch]
