"""What a GPU runs, on the pretend one of `tests.pretend_gpu`."""

import pytest
import torch

import steering
import trainer
from benchmarks.measuring import TensorBytes
from steering.evaluation.answering import Answerer, Question
from steering.model.sentences import numbered, tokenised
from steering.passes import products
from steering.passes.batching import bytes_per_token, default_batch_tokens
from tests.pretend_gpu import GPU, PretendGpu, WrongDevice, is_on_gpu, marked
from tests.tiny import SENTENCES, VARIANTS, tiny_lm
from trainer.engine import Engine, Recorder
from trainer.plan import make_plan

FEW = SENTENCES[:6]
MODELS = {**{name: VARIANTS[name] for name in ("llama, biases", "gemma2", "gemma3", "phi3")}, "gpt2": ("gpt2", {})}


@pytest.fixture
def gpu_bytes(monkeypatch):
    """The pretend GPU's memory: all of it, what no program holds, and what this process holds."""
    sizes = {"total": 1 << 30, "free": 1 << 30, "own": 0}
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (sizes["free"], sizes["total"]))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: sizes["own"])
    return sizes


def on_gpu(lm):
    marked([*lm.model.parameters(), *lm.model.buffers()])
    return lm


def test_the_pretend_gpu_finds_a_tensor_on_the_wrong_device():
    with PretendGpu():
        there = torch.ones(3, device=GPU)
        assert ((there + there.new_ones(3) * torch.tensor(2)).device, there.cpu().is_cpu) == (GPU, True)
        for mistake in (lambda: there + torch.ones(3), lambda: torch.ones(3)[there.long()], there.numpy):
            with pytest.raises(WrongDevice):
                mistake()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model", MODELS)
def test_training_resuming_recording_and_answering_keep_every_tensor_on_its_device(model, dtype, gpu_bytes, caplog):
    lm = tiny_lm(MODELS[model][0], **MODELS[model][1])
    lm.model.to(dtype)
    on_gpu(lm)
    with PretendGpu():
        assert lm.device == GPU
        plan, recorder = make_plan(lm, max_steps=2), Recorder("mean", {"0", "1"})
        sentences = list(tokenised(lm, numbered(FEW), plan.start_ids))
        first = Engine(lm, plan, sentences, batch_tokens=12, recorder=recorder)
        next(iter(first))
        results = [result for ended in Engine(lm, plan, sentences, saved=first.unfinished()) for result in ended]
        results += trainer.train(lm, FEW, recipe="paper", max_steps=1)
        style = steering.style_vectors(steering.record(lm, FEW, layers=[2]))["positive"]
        questions = [Question(text, size * style.vector) for text, _ in FEW[1:4] for size in (0, 1)]
        replies = Answerer(lm, [2], None, None, 4).replies(questions)

    assert first.path.passes.name == ("general" if model == "gpt2" else "packed")
    assert "slower" not in caplog.text
    assert (len(results), len(replies)) == (12, 6)
    assert not any(is_on_gpu(item.vector) for item in [*results, *recorder.activations, style])


@pytest.mark.parametrize("model", ["llama, biases", "gemma2", "phi3"])
def test_so_do_long_rows(model, gpu_bytes, caplog, monkeypatch):
    monkeypatch.setattr("steering.passes.packed.attention.SHORT", 0)
    lm = on_gpu(tiny_lm(MODELS[model][0], **MODELS[model][1]))
    with PretendGpu():
        assert len(list(trainer.train(lm, FEW, max_steps=2))) == 6
    assert "slower" not in caplog.text


def test_a_gpu_holds_no_copy_of_the_weights_and_its_batch_follows_its_memory_whatever_others_hold(lm, gpu_bytes):
    on_gpu(lm)
    with PretendGpu():
        assert products.fastest_products(lm.model) == products.Products()
        gpu_bytes.update(total=30_000_000, own=20_000_000)
        small = default_batch_tokens(lm, [1])
        assert 5_000_000 < small * bytes_per_token(lm, [1]) < 10_000_000
        assert default_batch_tokens(lm, [4]) > small  # fewer blocks are saved for the backward pass
        gpu_bytes["free"] = 1000
        assert default_batch_tokens(lm, [1]) == small
        gpu_bytes["own"] = 10_000_000
        assert default_batch_tokens(lm, [1]) == pytest.approx(2 * small, abs=1)
        gpu_bytes["total"] = 1 << 40
        assert default_batch_tokens(lm, [1]) == 16384


@pytest.mark.parametrize(("kind", "changes"), [("llama", {}), ("gemma3_text", {}), ("llama", {"hidden_act": "gelu"})])
def test_the_estimate_of_a_tokens_memory_covers_a_real_step(kind, changes, monkeypatch):
    monkeypatch.setattr(products, "half_precision_products", lambda _: products.Products())
    shape = {"num_hidden_layers": 16, "intermediate_size": 448, "vocab_size": 4000, "head_dim": 32}  # as in an 8B
    lm = tiny_lm(kind, **shape, **changes, initializer_range=0.02)
    lm.model.bfloat16()
    sentences = [(f"{text}, {other}", "a") for (text, _), (other, _) in zip(SENTENCES, SENTENCES[::-1], strict=True)]
    results = trainer.train(lm, sentences, layers=[2, 3, 4], max_steps=2, batch_tokens=900)
    with TensorBytes(lm.model) as memory:
        next(results)
    assert 0.4 < memory.peak / (900 * bytes_per_token(lm, [2, 3, 4])) < 1.2
