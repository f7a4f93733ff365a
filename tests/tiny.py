"""Tiny random models, with a real tokenizer, and sentences that they can be steered to."""

import csv
from copy import deepcopy
from functools import cache
from itertools import product

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from steering import LanguageModel

SUBJECTS = ["the soup", "this film", "our room", "my coat", "the band", "her talk", "a day out", "the old road"]
WORDS = {
    "positive": ["great", "lovely", "so good", "fine", "a joy", "very nice"],
    "negative": ["awful", "dull", "so bad", "poor", "a mess", "very sad"],
}
# 48 of each class, in turn.
SENTENCES = [
    (f"{subject} was {WORDS[label][index]}", label) for index, subject, label in product(range(6), SUBJECTS, WORDS)
]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
SHAPE = {
    "vocab_size": 384,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.25,  # large enough that logits can be sharp, and a loss under 5 is within reach
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.5] * 12,
    "long_factor": [4.0] * 12,
}
SLIDING = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"] * 3}
GEMMA = {**SLIDING, "head_dim": 16, "query_pre_attn_scalar": 24, "tie_word_embeddings": False}
# The packed path's families, with every option that changes their arithmetic.
VARIANTS = {
    "llama": ("llama", {}),
    "llama, biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "llama, tied": ("llama", {"tie_word_embeddings": True}),
    "llama 3": ("llama", {"head_dim": 16, "num_key_value_heads": 1, "rope_parameters": LLAMA3_ROPE}),
    "mistral": ("mistral", {"sliding_window": 3}),
    "qwen2": ("qwen2", {"use_sliding_window": True, **SLIDING}),
    "qwen3": ("qwen3", {"head_dim": 48}),
    "gemma2": ("gemma2", {**GEMMA, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 8.0}),
    "gemma3": ("gemma3_text", {**GEMMA, "final_logit_softcapping": 20.0}),
    "phi3": ("phi3", {"sliding_window": 3}),
    "phi3, longrope": ("phi3", {"original_max_position_embeddings": 64, "rope_parameters": LONGROPE}),
    "olmo2": ("olmo2", {}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 3}),
}


@cache
def _bpe():
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    learner = trainers.BpeTrainer(
        vocab_size=SHAPE["vocab_size"], special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator([text for text, _ in SENTENCES], learner)
    return bpe.to_str()


def tiny_tokenizer(**changes):
    options = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": CHAT_TEMPLATE, **changes}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(_bpe()), **options)


def tiny_model(kind="llama", **changes):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **deepcopy({**SHAPE, **changes}))).eval()


def tiny_lm(kind="llama", **changes):
    return LanguageModel(tiny_model(kind, **changes), tiny_tokenizer())


def roughened(lm):
    """A new model's norms are all ones and its biases zeros, which would hide a mistake in either."""
    with torch.no_grad():
        for weight in lm.model.parameters():
            if weight.ndim == 1:
                weight += 0.3 * torch.randn_like(weight)
    return lm


def save(lm, folder):
    lm.model.save_pretrained(folder)
    lm.tokenizer.save_pretrained(folder)
    return folder


def write_csv(path, sentences=SENTENCES):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *sentences])
    return path
