"""Every matrix product, whichever this processor would choose."""

import gc
from functools import partial

import pytest
import torch

import steering
import trainer
from steering.passes import int8, linear, products
from steering.passes.int8 import Int8Backward
from steering.passes.linear import FrozenLinear, UpcastLinear
from steering.passes.products import Products
from tests.tiny import SENTENCES, tiny_lm

HALF = [torch.bfloat16, torch.float16]
WAYS = {"native": FrozenLinear, "upcast": UpcastLinear, "int8": Int8Backward}
if products.has_onednn():
    WAYS["upcast, oneDNN"] = partial(UpcastLinear, product=linear.onednn)
needs_onednn = pytest.mark.skipif(not products.has_onednn(), reason="no oneDNN for this processor")


@pytest.fixture(autouse=True)
def uneven_pieces(monkeypatch):
    monkeypatch.setattr(linear, "PIECE", 3000)
    monkeypatch.setattr(int8, "PIECE", 1000)


def errors(found, true):
    return (found.double() - true).norm(dim=1) / true.norm(dim=1)


@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("rows", [40, linear.FEW_ROWS])
def test_both_directions_are_right_for_rows_of_any_size(rows, way, dtype):
    torch.manual_seed(0)
    weight, bias = (torch.randn(100, 72) * torch.logspace(-2, 0, 100)[:, None]).to(dtype), torch.randn(100).to(dtype)
    weight[7] = 0
    x, grad = ((torch.randn(rows, size) * torch.logspace(-3, 1, rows)[:, None]).to(dtype) for size in (72, 100))
    product = WAYS[way](weight, bias)
    forward, backward = product.forward(x), product.backward(grad)
    assert forward.dtype == backward.dtype == dtype
    assert errors(forward, x.double() @ weight.double().T + bias).max() < 0.005
    assert errors(backward, grad.double() @ weight.double()).max() < (0.03 if way == "int8" else 0.005)


def test_an_int8_row_that_is_zero_or_not_finite_harms_no_other():
    product, grad = Int8Backward(torch.randn(64, 32).bfloat16(), None), torch.randn(4, 64).bfloat16()
    clean = product.backward(grad)
    grad[0], grad[1, 3] = 0, torch.nan
    found = product.backward(grad)
    assert not found[0].any() and found[1].isnan().all() and torch.equal(found[2:], clean[2:])


@pytest.fixture
def int8_calls(monkeypatch):
    """As on a processor where converting and int8 both pay."""
    monkeypatch.setattr(products, "half_precision_products", lambda _: Products(UpcastLinear, int8_pays=True))
    calls, backward = [], Int8Backward.backward
    monkeypatch.setattr(Int8Backward, "backward", lambda *args: calls.append(1) or backward(*args))
    return calls


@pytest.mark.parametrize(
    ("dtype", "recipe", "uses_int8"),
    [(torch.bfloat16, "fast", True), (torch.bfloat16, "paper", False), (torch.float32, "fast", False)],
)
def test_only_the_fast_recipe_in_half_precision_rounds_to_int8(lm, dtype, recipe, uses_int8, int8_calls):
    lm.model.to(dtype)
    results = trainer.train(lm, SENTENCES[:4], recipe=recipe, max_steps=30)
    int8_calls.clear()
    assert all(result.exact or recipe == "paper" for result in list(results))
    assert bool(int8_calls) == uses_int8


def test_an_int8_gradient_that_is_too_coarse_is_not_used_and_the_path_stays_packed(lm, int8_calls, monkeypatch, caplog):
    monkeypatch.setattr(int8, "_peaks", lambda matrix: 100 * matrix.abs().amax(dim=1, keepdim=True))
    lm.model.bfloat16()
    results = trainer.train(lm, SENTENCES[:4])
    int8_calls.clear()
    assert [result.exact for result in results] == [True] * 4
    assert not int8_calls and not caplog.text


@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_half_precision_weights_are_held_once(kind, int8_calls):
    def held():
        gc.collect()
        real = (torch.Tensor, torch.nn.Parameter)  # another test's compilation leaves fake ones
        tensors = (t for t in gc.get_objects() if type(t) in real and t.layout == torch.strided)
        return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())

    lm = tiny_lm(kind, hidden_size=256, intermediate_size=1024)
    lm.model.bfloat16()
    before, results = held(), trainer.train(lm, SENTENCES[:2], layers=[0], max_steps=2)
    next(results)
    assert held() - before < 0.1 * sum(weight.nbytes for weight in lm.model.parameters())


def test_a_torch_without_the_private_products_says_so_and_goes_on(monkeypatch, caplog):
    monkeypatch.delattr(torch, "_int_mm")
    assert not products.has_int8.__wrapped__()
    assert "int8 product failed" in caplog.text
    if products.has_onednn():
        monkeypatch.setattr(products, "prepack", lambda weight: torch.ops.mkldnn.withdrawn(weight))
        assert not products.has_onednn.__wrapped__()
        assert "oneDNN product failed" in caplog.text


@needs_onednn
@pytest.mark.parametrize("rows", [1, 2, 40, 700])
def test_the_prepacked_copies_change_no_number(rows):
    weight, bias, x, grad = torch.randn(1536, 576), torch.randn(1536), torch.randn(rows, 576), torch.randn(rows, 1536)
    plain, prepacked = linear.OneDnnLinear(weight, bias), linear.PrepackedLinear(weight, bias)
    assert torch.equal(plain.forward(x), prepacked.forward(x))
    assert torch.equal(plain.backward(grad), prepacked.backward(grad))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_single_row_in_half_precision_gets_the_exact_product_but_for_rounding(dtype, has_bias):
    weight, bias, x = (torch.randn(shape).to(dtype) for shape in ((1536, 577), (1536,), (1, 577)))
    exact = x.double() @ weight.double().T + has_bias * bias.double()

    found = linear.HalfLinear(weight, bias if has_bias else None).forward(x)

    assert products.has_dot_products(dtype)
    assert (found.shape, found.dtype) == (exact.shape, dtype)
    assert (found - exact).norm() < torch.finfo(dtype).eps * exact.norm()


@pytest.mark.parametrize(
    ("features", "held_to", "is_native", "int8_pays"),
    [
        ("avx2", "AVX2", False, False),
        ("avx2 avx512_vnni avx512_bf16", "AVX512", False, True),
        ("avx2 avx512_vnni avx512_bf16", "AVX2", False, False),
        ("avx2 avx512_vnni avx512_bf16 amx_bf16", "AVX512", True, False),
        ("avx2 avx512_vnni avx512_bf16 sse4a", "AVX512", True, False),
        ("neon bf16", "DEFAULT", False, False),
    ],
    ids=["laptop", "Xeon", "Xeon held to AVX2", "Xeon with AMX", "EPYC", "Arm"],
)
def test_the_processors_features_choose_the_bf16_product(features, held_to, is_native, int8_pays, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features.split(), True))
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: held_to)
    found = products.half_precision_products(torch.bfloat16)
    assert (found.linear is linear.HalfLinear, found.int8_pays) == (is_native, int8_pays)


def test_a_run_says_when_its_backward_pass_is_in_int8(stylevec, int8_calls, corpus_csv, model_dir, tmp_path):
    job = [corpus_csv, "--model", model_dir, "--device", "cpu", "--dtype", "bf16", "--limit", 2, "--out", tmp_path]
    assert "backward pass in int8" in stylevec("train", *job).err
    assert "backward pass in int8" in stylevec("status", tmp_path).out


@needs_onednn
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_generating_makes_no_copy_of_the_weights(lm, dtype, monkeypatch):
    products.has_onednn()  # Its trial prepacks a small matrix.
    monkeypatch.delattr(linear, "prepack")
    lm.model.to(dtype)

    steering.generate(lm, "the soup was", max_new_tokens=3)

    assert lm.kept_decoder[1].path.name == "packed"
