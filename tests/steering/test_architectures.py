"""Training, recording and steering on ordinary decoder-only models, and what happens with the others."""

import pytest
import torch
import transformers

import steering
import trainer
from benchmarks.baselines import plain_score
from steering import InputError, LanguageModel
from steering.model.architecture import find_blocks
from steering.model.hooks import adding, residuals
from steering.model.start import start_context
from tests.tiny import SHAPE, save, tiny_lm, tiny_model, tiny_tokenizer

SENTENCES = [("the soup", "a"), ("the old road was very sad and so bad", "b"), ("my coat was fine", "a")]
GEMMA = {"head_dim": 32, "sliding_window": 4, "final_logit_softcapping": 20.0}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
HYBRID = {"head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "qwen2": {},
    "qwen3": {},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA,
    "phi3": {},
    "gpt2": {},
    "gpt_neox": {},
    "mixtral": EXPERTS,
    "bloom": {},
    "cohere": {"logit_scale": 0.5},
    "granite": {"logits_scaling": 2.0, "residual_multiplier": 0.5, "embedding_multiplier": 3.0},
    "olmo2": {},
    "phi": {},
    "gptj": {"rotary_dim": 16},
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 128, "pad_token_id": 1, "init_std": 0.25},
    "mamba": {"state_size": 4},
    "mamba2": {"state_size": 4, "num_heads": 8, "head_dim": 32, "n_groups": 1},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "qwen3_5_text": HYBRID,
}
VISION = {
    "num_hidden_layers": SHAPE["num_hidden_layers"],  # as deep as the decoder, to tempt the search for blocks
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}


def multimodal(kind):
    torch.manual_seed(0)
    if kind == "gemma3":
        config = transformers.Gemma3Config(text_config={**SHAPE, **GEMMA}, vision_config=VISION, mm_tokens_per_image=4)
    else:
        config = transformers.LlavaConfig(text_config={**SHAPE, "model_type": "llama"}, vision_config=VISION)
    return LanguageModel(transformers.AutoModelForImageTextToText.from_config(config), tiny_tokenizer())


def trained(lm, **options):
    results = list(trainer.train(lm, SENTENCES, **options))
    assert len(results) == len(SENTENCES)
    return results


def assert_true_numbers(lm):
    layers = [2, 3]
    start = start_context(lm, layers)
    for result in trained(lm, layers=layers, max_steps=4):
        loss, exact = plain_score(lm.model, layers, start, result.token_ids, result.vector)
        unsteered, _ = plain_score(lm.model, layers, start, result.token_ids, 0 * result.vector)
        assert (result.loss, result.exact) == (pytest.approx(loss.item(), rel=1e-3, abs=1e-3), exact)
        assert loss < unsteered

    activations = list(steering.record(lm, SENTENCES, layers=layers))
    seen = []
    with find_blocks(lm.model)[3].register_forward_hook(lambda _, __, output: seen.append(output)):
        lm.model(torch.tensor([start + activations[0].token_ids]))
    expected = (seen[0] if isinstance(seen[0], torch.Tensor) else seen[0][0])[0, -1]
    assert (activations[0].vector[1] - expected).norm() < 1e-4 * expected.norm()

    plain = steering.generate(lm, "hi", max_new_tokens=4)
    with steering.style_vectors(activations)["a"].apply(lm.model, strength=20):
        assert steering.generate(lm, "hi", max_new_tokens=4) != plain


@pytest.mark.parametrize("kind", MODELS)
def test_an_ordinary_decoder_trains_records_and_steers_on_a_fast_path(kind, caplog):
    assert_true_numbers(tiny_lm(kind, **MODELS[kind]))
    assert "slower path" not in caplog.text


@pytest.mark.parametrize("kind", ["gemma3", "llava"])
def test_so_does_a_text_decoder_inside_a_multimodal_model(kind, tmp_path, caplog):
    assert_true_numbers(steering.load(save(multimodal(kind), tmp_path), device="cpu"))
    assert "slower path" not in caplog.text


def test_a_users_hook_is_not_lost_on_the_packed_path(lm):
    lm.model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: 2 * output)
    assert_true_numbers(lm)


def test_a_model_whose_upper_blocks_read_the_lower_ones_falls_back_and_says_so(lm, caplog):
    blocks, shared = lm.model.model.layers, {}
    blocks[0].mlp.register_forward_hook(lambda _, __, output: shared.update(early=output))
    blocks[4].mlp.register_forward_hook(lambda _, __, output: output + shared.pop("early", 0))
    blocks[2].register_forward_hook(lambda *_: None if torch.is_grad_enabled() else shared.clear())
    for result in trained(lm, layers=[2], max_steps=2):
        loss, _ = plain_score(lm.model, [2], result.start_ids, result.token_ids, result.vector)
        assert result.loss == pytest.approx(loss.item(), rel=1e-3)
    assert "the general path disagrees" in caplog.text


@pytest.mark.parametrize(
    ("kind", "cause"), [("bert", "encoder-only"), ("t5", "encoder-decoder"), ("vit", "not generate")]
)
def test_other_kinds_of_model_are_refused_from_their_config_alone(kind, cause, tmp_path):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=f"{cause}.*decoder-only"):
        steering.load(tmp_path)


@pytest.mark.parametrize("work", [trainer.train, steering.record])
def test_a_model_that_looks_ahead_is_refused_whatever_it_calls_itself(work):
    with pytest.raises(InputError, match="looks ahead"):
        list(work(tiny_lm("bert-generation"), SENTENCES))


def test_a_model_with_several_residual_streams_is_steered_in_each():
    per_layer = {"vocab_size_per_layer_input": SHAPE["vocab_size"], "hidden_size_per_layer_input": 8}
    lm = tiny_lm("gemma3n_text", **GEMMA, **per_layer, num_kv_shared_layers=0, laurel_rank=4)
    ids, vector = torch.tensor([[0, 40, 41], [0, 50, 51]]), torch.randn(2, 1, lm.width)
    before = residuals(lm.model, ids, [2])
    with adding(lm.model, [2], vector):
        torch.testing.assert_close(residuals(lm.model, ids, [2]), before + vector[:, None], atol=1e-3, rtol=0)
    for result in trained(lm, layers=[2], max_steps=2):
        loss, _ = plain_score(lm.model, [2], result.start_ids, result.token_ids, result.vector)
        assert result.loss == pytest.approx(loss.item(), rel=1e-3)


def test_an_encoder_in_memory_is_refused_too():
    with pytest.raises(InputError, match="encoder-only"):
        LanguageModel(tiny_model("bert"), tiny_tokenizer())
