"""Every command, on a tiny random model of each current family."""

import io
import json

import pytest
import torch

import steering
from benchmarks.baselines import plain_score
from jobs import api
from steering.model.prompts import prompt_ids
from tests import templates
from tests.jobs import runs
from tests.templates import chat_lm
from tests.tiny import SENTENCES, save

SMALL = {
    "num_hidden_layers": 4,
    "hidden_size": 32,
    "intermediate_size": 32,
    "head_dim": 8,
    "max_position_embeddings": 512,
}
SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}
LINEAR = {"layer_types": ["linear_attention", "full_attention"] * 2, "linear_num_key_heads": 2}
LINEAR |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
PER_LAYER = {"vocab_size_per_layer_input": 400, "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2, **SLIDING}
MAMBA = {"layer_types": ["mamba", "attention"] * 2, "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 16}
FAMILIES = {
    "qwen3_5_text": (templates.MAY_THINK, LINEAR),
    "qwen3_next": (templates.ALWAYS_THINKS, {**LINEAR, **EXPERTS, "shared_expert_intermediate_size": 16}),
    "qwen3_moe": (templates.MAY_THINK, EXPERTS),
    "gemma4_text": (templates.PLAIN, {**PER_LAYER, "global_head_dim": 16}),
    "gemma3n_text": (templates.ALTERNATING, {**PER_LAYER, "laurel_rank": 4}),
    "gpt_oss": (templates.CHANNELS, {**SLIDING, **LOCAL_EXPERTS}),
    "llama4_text": (templates.PARTS, {**LOCAL_EXPERTS, "intermediate_size_mlp": 32, "attention_chunk_size": 16}),
    "granitemoehybrid": (templates.DATED, {**MAMBA, **LOCAL_EXPERTS, "shared_intermediate_size": 16}),
    "olmo3": (templates.ALWAYS_THINKS, SLIDING),
    "ministral3": (templates.ALTERNATING, {}),
    "lfm2": (templates.PLAIN, {"layer_types": ["conv", "full_attention"] * 2, "block_multiple_of": 16}),
}


@pytest.mark.parametrize("kind", FAMILIES)
def test_every_command_works(kind, stylevec, brief, briefly, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    template, shape = FAMILIES[kind]
    save(chat_lm(template, kind=kind, **SMALL | shape), tmp_path / "model")
    records = [{"prompt": "hi", "text": text, "label": label} for text, label in SENTENCES[:16]]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    data, vector = ["chats.jsonl", "--model", "model", "--device", "cpu"], "run/styles/trained/positive.safetensors"

    assert "--layers" in stylevec("layers", *data).out
    stylevec("train", *data, "--out", "run", "--layers", "1,2", "--max-steps", 3, "--max-loss", 1e-9, "--limit", 12)
    stylevec("activations", "--out", "run", "--device", "cpu")
    stylevec("aggregate", "run", "--max-loss", 1000)
    stylevec("refine", "run", "--label", "positive", "--embedding-model", brief["embedding_model"], "--device", "cpu")
    stylevec("compare", "run", *briefly, "--device", "cpu")
    stylevec("export", vector, "--gguf", "positive.gguf")
    steered = ["--vector", vector, "--strength", 9, "--max-new-tokens", 4, "--device", "cpu"]
    answer = stylevec("generate", "hi", *steered).out
    monkeypatch.setattr("sys.stdin", io.StringIO("hi\nagain\n"))

    assert stylevec("chat", *steered).out.startswith(answer)
    assert {"trained", "activation", "refined"} <= set(api.results("run").dropna(subset="good").method)
    lm, row = steering.load("model", device="cpu"), runs.rows(tmp_path / "run")[0]
    assert answer != steering.generate(lm, "hi", max_new_tokens=4) + "\n"
    loss, _ = plain_score(
        lm.model, [1, 2], prompt_ids(lm, "hi"), row["token_ids"], torch.tensor(row["vector"]).view(2, -1)
    )
    assert row["loss"] == pytest.approx(loss.item(), rel=1e-3)
