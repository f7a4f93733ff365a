"""Rows past the length at which attention's scores are written out, and rows that share a long prompt."""

import random

import pytest
import torch

import steering
import trainer
from benchmarks.baselines import plain_score
from benchmarks.measuring import TensorBytes
from steering.model.sentences import LONGEST_PROMPT
from steering.passes.decoder import Decoder
from steering.passes.linear import FrozenLinear
from steering.passes.packed import attention
from steering.passes.packed.model import PackedModel
from steering.passes.products import Products
from steering.passes.sparsity import EXACT
from tests.tiny import SENTENCES, VARIANTS, roughened, tiny_lm
from tests.trainer.test_objective import assert_equals_plain_loop


@pytest.fixture
def every_row_is_long(monkeypatch):
    monkeypatch.setattr(attention, "SHORT", 0)
    monkeypatch.setattr(attention, "STRETCH", 4)


@pytest.mark.parametrize("size", [3, [0.0, 0.0, 0.0, 3.0]], ids=["apart", "sharing a prefix"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_family_has_the_plain_loops_loss_and_gradient(variant, size, every_row_is_long):
    lm = roughened(tiny_lm(VARIANTS[variant][0], **VARIANTS[variant][1]))
    assert_equals_plain_loop(PackedModel, lm, [1, 2], size=size)


@pytest.mark.parametrize("variant", ["llama", "gemma2", "mistral"])
def test_decoding_goes_on_from_a_long_prompt(variant, every_row_is_long):
    assert Decoder(tiny_lm(VARIANTS[variant][0], **VARIANTS[variant][1])).path.name == "packed"


@pytest.mark.parametrize("short", [0, attention.SHORT])
def test_an_overflow_in_a_prompt_reaches_its_own_row_and_no_other(lm, short, monkeypatch):
    monkeypatch.setattr(attention, "SHORT", short)
    with torch.no_grad():
        lm.model.get_input_embeddings().weight[lm.encode(["#"])[0]] = torch.nan
    rows = [("the soup", "a", "#"), ("my coat was fine", "b", "so good")]
    assert {own.label: own.loss == torch.inf for own in trainer.train(lm, rows, max_steps=1)} == {"a": True, "b": False}
    assert {own.label: bool(own.vector.isfinite().all()) for own in steering.record(lm, rows)} == {
        "a": False,
        "b": True,
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "changes"), [("llama", {}), ("mistral", {"sliding_window": 100}), VARIANTS["gemma2"]], ids=lambda own: ""
)
def test_a_steps_memory_grows_in_proportion_to_length(kind, changes, dtype):
    lm = tiny_lm(kind, **{**changes, "hidden_size": 32, "num_hidden_layers": 6, "max_position_embeddings": 4096})
    lm.model.to(dtype)
    passes = PackedModel(lm, [2])

    def peak(tokens):
        row = random.Random(0).choices(range(384), k=tokens)
        with TensorBytes(lm.model) as memory:
            states = passes.prefill([row]).prefix_states
            passes.score([row], states, torch.ones(1, 1, lm.width), [row[-4:]], EXACT).gradient([0])
        return memory.peak

    assert peak(1536) < 3.3 * peak(512)


@pytest.mark.parametrize("kind", ["llama", "gpt_neox"])
@pytest.mark.parametrize("work", [trainer.train, steering.record])
def test_the_rows_of_a_long_prompt_read_it_once_even_past_the_batchs_budget(kind, work, monkeypatch):
    lm, tokens = tiny_lm(kind, max_position_embeddings=1024), []
    first_weight = next(w for w in lm.model.get_decoder().layers[0].parameters() if w.ndim == 2)

    class Counting(FrozenLinear):
        def forward(self, x):
            tokens.extend([len(x)] * (self._weight.data_ptr() == first_weight.data_ptr()))
            return super().forward(x)

    for module in ("general", "packed.stack"):
        monkeypatch.setattr(f"steering.passes.{module}.fastest_products", lambda _: Products(Counting))
    prompts = [" ".join([word] * 150) for word in ("so", "very")]
    rows = [(text, label, prompts[place % 2]) for place, (text, label) in enumerate(SENTENCES[::13])]
    results = work(lm, rows, batch_tokens=100, **{"max_steps": 1} if work is trainer.train else {})
    results = [next(results), *results]

    read_alone = sum(len(own.start_ids) + len(own.token_ids) for own in results)
    assert len(results) == 8 and sum(count for count in tokens if count > 100) < 0.3 * read_alone
    for own in results if work is trainer.train else ():
        loss, _ = plain_score(lm.model, own.layers, own.start_ids, own.token_ids, own.vector)
        assert own.loss == pytest.approx(loss.item(), rel=1e-3)


def test_a_prompt_past_the_limit_is_refused_though_the_model_could_read_it(caplog):
    lm = tiny_lm(max_position_embeddings=1 << 20)
    rows = [("the soup", "a", "so " * LONGEST_PROMPT), ("my coat", "b", "so")]
    assert [own.text for own in trainer.train(lm, rows, max_steps=1)] == ["my coat"]
    assert "the limit is 16,384" in caplog.text
