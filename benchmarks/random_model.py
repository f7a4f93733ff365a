"""Models with random weights, which need no download."""

import random
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from jobs.settings import ModelSettings
from steering import LanguageModel
from steering.model.devices import choose_device, choose_dtype

VOCABULARY = 32000


def random_model(kind: str, device: torch.device, dtype: torch.dtype, **shape: Any) -> LanguageModel:
    config = AutoConfig.for_model(kind, **{"vocab_size": VOCABULARY, **shape})
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    return LanguageModel(model.requires_grad_(False), PreTrainedTokenizerFast(tokenizer_object=words, bos_token="w1"))


def random_7b(blocks: int, settings: ModelSettings) -> LanguageModel:
    """Return a random model of LLaMA-7B's shape, with this many blocks."""
    device = choose_device(settings.device)
    shape = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32}
    return random_model("llama", device, choose_dtype(settings.dtype, device), num_hidden_layers=blocks, **shape)


def random_sentences(count: int) -> list[tuple[str, str]]:
    """Return sentences of 4 to 14 tokens, like Yelp's short ones, with two labels in turn."""
    rng = random.Random(0)
    sentences = []
    for place in range(count):
        tokens = rng.sample(range(2, VOCABULARY), rng.randint(4, 14))
        text = " ".join(f"w{token}" for token in tokens)
        sentences.append((text, str(place % 2)))
    return sentences
