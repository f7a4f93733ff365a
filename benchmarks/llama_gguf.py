"""Writes a Llama with a byte-level tokenizer as a GGUF model, since packaged builds of llama.cpp have no converter."""

import json
from pathlib import Path

import gguf

from steering.model.language_model import LanguageModel

CONTEXT_TOKENS = 256

GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


def write_gguf_model(lm: LanguageModel, path: Path) -> None:
    """Write the weights in fp32."""
    config = lm.model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(lm.depth)
    writer.add_context_length(CONTEXT_TOKENS)
    writer.add_embedding_length(lm.width)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    _add_tokenizer(writer, lm)

    for name, weight in lm.model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp's RoPE turns neighbouring features together
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        for ours, theirs in GGUF_NAMES.items():
            name = name.replace(ours, theirs)
        writer.add_tensor(name, weight.float().numpy())

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: gguf.GGUFWriter, lm: LanguageModel) -> None:
    tokens = lm.tokenizer.convert_ids_to_tokens(range(lm.model.config.vocab_size))
    merges = json.loads(lm.tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([token or f"<unused{number}>" for number, token in enumerate(tokens)])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_add_bos_token(False)
