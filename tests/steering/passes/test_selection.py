"""Which path a model takes, and what the self-check finds."""

import pytest
import torch
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer
from transformers.utils.quantization_config import Mxfp4Config

import steering
import trainer
from benchmarks.baselines import plain_score
from steering import InputError
from steering.passes.selection import for_recording, for_training
from tests.tiny import SENTENCES, VARIANTS, tiny_lm
from trainer.recipes import FAST

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def choice_for(lm):
    return for_training(lm, [2, 3], FAST.sparsity, allow_int8=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_family_takes_the_packed_path_in_every_dtype_and_stores_true_losses(variant, dtype):
    kind, changes = VARIANTS[variant]
    lm = tiny_lm(kind, **changes)
    lm.model.to(dtype)
    assert choice_for(lm).passes.name == for_recording(lm, [2, 3]).passes.name == "packed"
    results = list(trainer.train(lm, SENTENCES[:3], max_steps=3))
    assert len(results) == 3
    for r in results:
        loss, _ = plain_score(lm.model, r.layers, r.start_ids, r.token_ids, r.vector)
        unsteered, _ = plain_score(lm.model, r.layers, r.start_ids, r.token_ids, 0 * r.vector)
        assert r.vector.dtype == torch.float32 and r.loss < unsteered
        assert r.loss == pytest.approx(loss.item(), abs=0.5 if dtype == torch.bfloat16 else 0.1)


class Adapted(torch.nn.Linear):
    pass


def adapt(model):
    model.model.layers[4].mlp.up_proj.__class__ = Adapted


@pytest.mark.parametrize(
    ("kind", "changes", "alter", "reason"),
    [
        ("gpt2", {}, None, "does not serve gpt2"),
        ("llama", {"hidden_act": "relu"}, None, "activation relu"),
        ("llama", {}, adapt, "adapter"),
        ("llama", {}, torch.nn.Module.double, "float64"),
        ("llama", {}, lambda model: model.model.layers[1].register_forward_hook(lambda *_: None), "hooks"),
    ],
)
def test_any_other_model_takes_the_general_path_and_says_why(kind, changes, alter, reason):
    lm = tiny_lm(kind, **changes)
    if alter:
        alter(lm.model)
    assert str(choice_for(lm)).startswith("the general path, because")
    assert reason in choice_for(lm).why_slow == for_recording(lm, [2]).why_slow


def test_the_hooks_that_transformers_leaves_behind_cost_nothing(lm):
    lm.model(torch.tensor([[0, 5]]), output_hidden_states=True)
    assert choice_for(lm).why_slow is None


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_self_check_finds_arithmetic_that_the_packed_path_does_not_know(lm, dtype, caplog):
    lm.model.to(dtype).model.layers[1].mlp.act_fn = torch.nn.Tanh()
    assert choice_for(lm).passes.name == "general"
    assert "the packed path disagrees" in for_recording(lm, [2]).why_slow
    assert "the packed path disagrees" in caplog.text


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("kind", "part"), [("llama", "mlp.act_fn"), ("llama", "input_layernorm"), ("gpt_neox", "mlp.act")]
)
def test_a_kernel_with_no_backward_pass_is_refused_though_autograd_agrees_with_itself(kind, part, dtype):
    lm = tiny_lm(kind)
    for block in lm.model.to(dtype).get_decoder().layers:
        module = block.get_submodule(part)
        module.forward = torch.no_grad()(module.forward)
    with pytest.raises(InputError, match="finite differences"):
        trainer.train(lm, SENTENCES, layers=[1, 2])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "mixtral", "bloom", "phi"])
@pytest.mark.parametrize("layers", [[0], [2, 3], [5]])
def test_rounding_and_a_router_do_not_pass_for_a_wrong_gradient(kind, layers, dtype):
    lm = tiny_lm(kind)
    lm.model.to(dtype)
    assert for_training(lm, layers, FAST.sparsity).passes.name == "general"


def test_a_quantiser_that_passes_no_gradient_is_refused_for_training_alone(lm):
    lm.model.hf_quantizer = Mxfp4HfQuantizer(Mxfp4Config())
    with pytest.raises(InputError, match="passes no gradient"):
        trainer.train(lm, SENTENCES)
    assert len(list(steering.record(lm, SENTENCES[:2]))) == 2


@pytest.mark.parametrize("work", [trainer.train, steering.record])
def test_cudnn_attention_is_off_in_our_passes_and_as_it_was_after_them(work):
    lm, seen = tiny_lm("gpt2"), []
    results = work(lm, SENTENCES[:2])
    lm.model.transformer.h[0].attn.register_forward_hook(
        lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled())
    )
    list(results)
    assert set(seen) == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()
