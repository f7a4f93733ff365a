"""A vector as a PEFT adapter."""

import json
import subprocess
import sys
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from huggingface_hub import ModelCard
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, Qwen3_5Config

import steering
from steering.export import chats
from steering.model.prompts import prompt_ids
from steering.model.start import PLAIN_TEXT, residual_rms
from tests import llama_cpp
from tests.jobs.export.conftest import largest_file
from tests.steering.model.test_hooks import style_for
from tests.steering.test_architectures import HYBRID
from tests.tiny import SENTENCES, SHAPE, save, tiny_lm, tiny_tokenizer

PLAIN_PEFT = """
import sys
sys.modules.update(dict.fromkeys(["steering", "trainer", "jobs"]))  # importing any of them now fails
import peft, torch, transformers, warnings
for folder in sys.argv[1:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/model")
    with warnings.catch_warnings(action="error", category=UserWarning):  # such as one of missing keys
        model = peft.PeftModel.from_pretrained(model, f"{folder}/adapter")
    torch.save(model(torch.load(f"{folder}/ids.pt")).logits, f"{folder}/logits.pt")
"""
EVERY_LAYER = (0, 1, 2, 3)


@pytest.fixture(autouse=True)
def brief_chats(monkeypatch):
    monkeypatch.setattr(chats, "SHORT_TOKENS", 4)
    monkeypatch.setattr(chats, "LONG_TOKENS", 24)


def vector_in(folder, kind="llama", layers=(1, 2), offset=1.0, **changes):
    lm = tiny_lm(kind, **{"num_hidden_layers": 4, "initializer_range": 0.05, "max_position_embeddings": 96, **changes})
    return saved_with_vector(lm, folder, layers, offset)


def saved_with_vector(lm, folder, layers=(1, 2), offset=1.0):
    """A trained model's residual has a part that all tokens share, which the adapter reads. `offset` gives one."""
    embeddings = lm.model.get_input_embeddings().weight.data
    embeddings += offset * embeddings.std() * torch.randn(lm.width)
    lm = steering.load(save(lm, folder / "model"), device="cpu")
    style = style_for(lm, layers)
    style = replace(style, vector=0.03 * style.vector * torch.tensor(residual_rms(lm, layers))[:, None])
    style.save(folder / "warm.safetensors")
    return lm, style, folder / "warm.safetensors"


def divergence(first, second):
    first, second = first.log_softmax(dim=-1), second.log_softmax(dim=-1)
    return (first.exp() * (first - second)).sum().item()


def test_plain_peft_steers_each_family_with_the_adapter(stylevec, tmp_path):
    """One process serves all, since it takes seconds to start."""
    cases = {
        "llama": {"layers": EVERY_LAYER},
        "qwen2": {},
        "qwen3": {"layers": (3,), "head_dim": 32},
        "mistral": {"layers": EVERY_LAYER},
        "phi3": {},
        "granite": {"residual_multiplier": 0.5},
        "gpt2": {},
    }
    expected = {}
    for kind, changes in cases.items():
        lm, style, file = vector_in(tmp_path / kind, kind, **changes)
        (other := replace(style, vector=style.vector.flip(1))).save(second := tmp_path / kind / "other.safetensors")
        said = stylevec("export", file, "--vector", second, "--strength", -0.5, "--lora", tmp_path / kind / "adapter")
        assert "of the KL divergence" in said.out
        torch.save(ids := torch.tensor(lm.encode([PLAIN_TEXT]))[:, :64], tmp_path / kind / "ids.pt")
        with (style - 0.5 * other).apply(lm.model):
            steered = lm.model(ids).logits
        expected[kind] = steered, lm.model(ids).logits

    subprocess.run([sys.executable, "-c", PLAIN_PEFT, *cases], cwd=tmp_path, check=True)

    for kind, (steered, plain) in expected.items():
        assert divergence(steered, torch.load(tmp_path / kind / "logits.pt")) < 0.05 * divergence(steered, plain), kind


def test_the_adapter_has_the_layout_that_servers_read_and_a_card_in_which_a_label_stays_text(stylevec, tmp_path):
    _, style, file = vector_in(tmp_path)
    replace(style, label="a|b\n# <img src=x> [c](d)").save(file)
    stylevec("export", file, "--lora", out := tmp_path / "adapter")

    config = json.loads((out / "adapter_config.json").read_text())
    assert [config[key] for key in ("r", "lora_alpha", "bias", "target_modules")] == [1, 1, "none", ["down_proj"]]
    assert {key: list(own.shape) for key, own in load_file(out / "adapter_model.safetensors").items()} == {
        f"base_model.model.model.layers.{layer}.mlp.down_proj.lora_{letter}.weight": shape
        for layer in EVERY_LAYER
        for letter, shape in {"A": [1, 128], "B": [128, 1]}.items()
    }
    card = ModelCard.load(out / "README.md")
    assert card.data.library_name == "peft" and "| layers | 1, 2 |" in card.text and "KL divergence" in card.text
    assert not any(markup in card.text for markup in ("a|b", "\n# <", "<img", "[c]"))
    assert not any(bytes(tmp_path) in path.read_bytes() for path in out.iterdir())


def test_the_adapter_of_a_multimodal_model_steers_the_class_that_servers_load(stylevec, tmp_path):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 128}
    text = {**SHAPE, **HYBRID, "num_hidden_layers": 4, "initializer_range": 0.05, "max_position_embeddings": 96}
    torch.manual_seed(0)
    whole = AutoModelForImageTextToText.from_config(Qwen3_5Config(text_config=text, vision_config=vision)).eval()
    lm, style, file = saved_with_vector(steering.LanguageModel(whole, tiny_tokenizer()), tmp_path, offset=4)
    assert type(lm.model) is not type(whole)

    stylevec("export", file, "--lora", tmp_path / "adapter")

    ids = torch.tensor(lm.encode([PLAIN_TEXT]))[:, :64]
    with style.apply(lm.model):
        steered = lm.model(ids).logits
    served = PeftModel.from_pretrained(whole, tmp_path / "adapter")(ids).logits
    assert divergence(steered, served) < 0.05 * divergence(steered, lm.model(ids).logits)


def test_an_adapter_that_is_not_close_is_not_written(stylevec, tmp_path):
    file = vector_in(tmp_path, offset=0, intermediate_size=8)[2]
    assert "At most 5% may be left" in stylevec("export", file, "--lora", tmp_path / "adapter", status=2).err
    assert {path.name for path in tmp_path.iterdir()} == {"model", "warm.safetensors"}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("olmo2", {}),
        ("gemma2", {}),
        ("qwen3_moe", {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}),
    ],
)
def test_an_architecture_that_allows_none_is_told_which_export_works(stylevec, tmp_path, kind, changes):
    file = vector_in(tmp_path, kind, **changes)[2]
    error = stylevec("export", file, "--lora", tmp_path / "adapter", status=2).err
    assert "no adapter can add the vector" in error and "--gguf" in error


def test_a_full_disk_leaves_no_adapter(stylevec, tmp_path):
    file = vector_in(tmp_path)[2]
    with largest_file(2000):
        assert "make room" in stylevec("export", file, "--lora", tmp_path / "adapter", status=2).err
    assert {path.name for path in tmp_path.iterdir()} == {"model", "warm.safetensors"}


def test_the_measured_chats_share_no_prompt_with_the_fitted_ones_and_some_are_long(lm):
    fitting, testing = chats.steered_chats(lm, [0], torch.zeros(1, lm.width))
    prompts = [{tuple(chat.ids[: chat.prompt_tokens]) for chat in own} for own in (fitting, testing)]
    assert not prompts[0] & prompts[1]
    assert {len(chat.ids) - chat.prompt_tokens for chat in testing if chat.is_long} == {chats.LONG_TOKENS}


def test_llama_server_takes_each_requests_strengths(stylevec, tmp_path):
    lm = tiny_lm(num_hidden_layers=4, initializer_range=0.05, max_position_embeddings=96)
    llama_cpp.answer_in_letters(lm)
    lm, warm, _ = saved_with_vector(lm, tmp_path, offset=3.0)
    styles = [5 * warm, 5 * replace(warm, vector=warm.vector.roll(1, dims=1))]
    for number, style in enumerate(styles):
        style.save(tmp_path / f"{number}.safetensors")
        stylevec("export", tmp_path / f"{number}.safetensors", "--lora", tmp_path / f"adapter-{number}")
    prompts = [prompt_ids(lm, text) for text, _ in SENTENCES[:8]]
    choices = [(0, 0), (1, 0), (0, 1), (0.5, 1)]

    def errors(responses, strengths):
        """The mean distance of the server's likeliest tokens' log-probabilities from those under `apply`."""
        distances = []
        for prompt, response in zip(prompts, responses, strict=True):
            with styles[0].apply(lm.model, strengths[0]), styles[1].apply(lm.model, strengths[1]):
                expected = lm.model(torch.tensor([prompt])).logits[0, -1].log_softmax(dim=-1)
            likeliest = response["completion_probabilities"][0]["top_logprobs"]
            distances += [abs(token["logprob"] - expected[token["id"]].item()) for token in likeliest]
        return fmean(distances)

    with llama_cpp.serving(lm, tmp_path, "--lora", "adapter-0/adapter.gguf,adapter-1/adapter.gguf") as complete:
        for strengths in choices:
            adapters = [{"id": number, "scale": scale} for number, scale in enumerate(strengths)]
            responses = [complete(prompt, 1, lora=adapters, n_probs=10) for prompt in prompts]
            found = {choice: errors(responses, choice) for choice in choices}
            assert min(found, key=found.get) == strengths
            # An adapter may leave 5% of the divergence, which goes with the square of this distance.
            assert found[strengths] < max(0.05**0.5 * found[0, 0], 1e-3)
