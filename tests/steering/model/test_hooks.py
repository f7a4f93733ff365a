import pytest
import torch

import steering
from steering import InputError, StyleVector
from steering.model.architecture import find_blocks
from steering.model.hooks import adding, block_outputs, residuals
from tests.tiny import tiny_lm

IDS = torch.tensor([[0, 40, 41, 42], [0, 50, 51, 52]])


def style_for(lm, layers=(2,), seed=0):
    vector = torch.randn(len(layers), lm.width, generator=torch.Generator().manual_seed(seed))
    return StyleVector(label="warm", method="trained", model=lm.name, layers=layers, vector=10 * vector)


def hook_count(model):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules())


@pytest.mark.parametrize(("kind", "output_type"), [("llama", torch.Tensor), ("bloom", tuple)])
def test_both_rows_move_by_the_vector_whether_blocks_return_a_tensor_or_a_tuple(kind, output_type):
    lm = tiny_lm(kind)
    assert isinstance(block_outputs(lm.model, IDS, [2])[0], output_type)
    style, before = style_for(lm), residuals(lm.model, IDS, [2])
    with style.apply(lm.model, strength=2):
        moved = residuals(lm.model, IDS, [2]) - before
    torch.testing.assert_close(moved, 2 * style.vector.expand_as(moved), atol=1e-3, rtol=0)


def test_each_row_can_have_its_own_strength(lm):
    style = style_for(lm)
    with style.apply(lm.model, strength=[0, -1.5]):
        together = lm.model(IDS).logits
    with style.apply(lm.model, strength=-1.5):
        second = lm.model(IDS[1:]).logits
    torch.testing.assert_close(together, torch.cat([lm.model(IDS[:1]).logits, second]), atol=1e-3, rtol=0)


def test_strength_zero_leaves_the_logits_and_the_state_dict_of_qwen3_as_they_are():
    lm = tiny_lm("qwen3")
    keys, logits = list(lm.model.state_dict()), lm.model(IDS).logits
    with style_for(lm).apply(lm.model, strength=0):
        assert torch.equal(lm.model(IDS).logits, logits)
        assert list(lm.model.state_dict()) == keys


def test_an_exception_inside_a_steered_block_leaves_no_hook(lm):
    logits = lm.model(IDS).logits
    hooks = hook_count(lm.model)
    with pytest.raises(ZeroDivisionError), style_for(lm, (1, 2)).apply(lm.model):
        assert hook_count(lm.model) == hooks + 2
        raise ZeroDivisionError
    assert hook_count(lm.model) == hooks
    assert torch.equal(lm.model(IDS).logits, logits)


def test_a_failure_while_hooks_go_on_leaves_none(lm):
    with pytest.raises(IndexError), adding(lm.model, [1, 99], torch.zeros(2, lm.width)):
        pass
    assert hook_count(lm.model) == 0


def test_layer_n_is_the_output_of_block_n_and_the_last_is_not_normalised(lm):
    hidden_states = lm.model(IDS, output_hidden_states=True).hidden_states
    second, last = residuals(lm.model, IDS, [1, lm.depth - 1]).unbind(2)
    assert torch.equal(second, hidden_states[2])
    assert not torch.allclose(last, hidden_states[-1], atol=0.1)
    torch.testing.assert_close(lm.model.model.norm(last), hidden_states[-1])


def test_recording_runs_nothing_above_its_last_layer(lm):
    calls = []
    for index, block in enumerate(find_blocks(lm.model)):
        block.register_forward_hook(lambda *_, index=index: calls.append(index))
    residuals(lm.model, IDS, [1, 2])
    assert calls == [0, 1, 2]


def test_generation_is_steered_from_the_first_token_with_the_cache_on_or_off(lm):
    options = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": None}
    plain = lm.model.generate(IDS, **options)
    with style_for(lm).apply(lm.model, strength=5):
        cached, uncached = (lm.model.generate(IDS, use_cache=use, **options) for use in (True, False))
        first = lm.model(IDS).logits[:, -1].argmax(-1)
    assert torch.equal(cached, uncached)
    assert torch.equal(cached[:, 4], first)
    assert (first != plain[:, 4]).all()


def test_a_vector_of_another_width_or_depth_is_refused_naming_both(lm):
    narrow, shallow = tiny_lm(hidden_size=64), tiny_lm(num_hidden_layers=2)
    narrow.model.name_or_path = "narrow/model"
    with pytest.raises(InputError, match=r"LlamaForCausalLM \(width 128.*narrow/model \(width 64"):
        style_for(lm).apply(narrow.model)
    with pytest.raises(InputError, match=r"up to layer 2.*layers 0 to 1"):
        style_for(lm).apply(shallow.model)


def test_a_vector_for_another_model_of_the_same_shape_warns_naming_both(lm, caplog):
    lm.model.name_or_path = "other/model"
    with style_for(lm).apply(lm.model):
        steering.generate(lm, "hello", max_new_tokens=1)
    assert "made for LlamaForCausalLM, and may not steer other/model" in caplog.text
