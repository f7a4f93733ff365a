"""Running a Llama with a byte-level tokenizer in real llama.cpp, whose packaged builds have no converter."""

import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, Request, build_opener

import gguf
import numpy as np
import pytest
import torch

from jobs.work.workers import free_port

EXACT = ["-fa", "off", "-ctk", "f32", "-ctv", "f32", "-ngl", "0"]

NAMES = {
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


def write_model(lm, path):
    config, writer = lm.model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(lm.depth)
    writer.add_context_length(256)
    writer.add_embedding_length(lm.width)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    tokens = lm.tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    writer.add_token_list([token or f"<unused{number}>" for number, token in enumerate(tokens)])
    merges = json.loads(lm.tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_add_bos_token(False)
    for name, weight in lm.model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp turns neighbouring features together
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        for ours, theirs in NAMES.items():
            name = name.replace(ours, theirs)
        writer.add_tensor(name, weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def last_logits(model, text, *flags):
    folder = model.parent / "logits"
    command = ["llama-debug", "-m", model, "-p", text, *EXACT, "--save-logits", "--logits-output-dir", folder, *flags]
    subprocess.run(command, check=True, capture_output=True)
    return torch.tensor(np.fromfile(folder / f"llamacpp-{model.stem}.bin", dtype=np.float32))


def answer_in_letters(lm):
    """The server refuses an answer that is not UTF-8."""
    texts = lm.tokenizer.batch_decode([[token] for token in range(len(lm.tokenizer))])
    is_text = torch.tensor([text.isascii() and text.isalpha() for text in texts])
    lm.model.lm_head.weight.data[: len(texts)][~is_text] = 0
    lm.model.lm_head.weight.data[len(texts) :] = 0


@contextmanager
def serving(lm, folder, *flags):
    """Yields a function from a prompt's tokens, a count and the request's other fields to the greedy response."""
    if not shutil.which("llama-server") and not os.environ.get("CI"):
        pytest.skip("llama.cpp is not installed")
    write_model(lm, folder / "model.gguf")
    port = free_port()

    def complete(prompt, count, **fields):
        body = {"prompt": prompt, "n_predict": count, "temperature": 0, "return_tokens": True, **fields}
        request = Request(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode())
        deadline = time.monotonic() + 60
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):  # until it has loaded
                return json.load(build_opener(ProxyHandler({})).open(request, timeout=30))
            time.sleep(0.2)
        pytest.fail("llama-server gave no answer")

    command = [
        "llama-server",
        "-m",
        "model.gguf",
        *flags,
        *EXACT,
        "-t",
        "1",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with subprocess.Popen(command, cwd=folder) as server:
        try:
            yield complete
        finally:
            server.terminate()
