"""What only a real GPU can show. Each test is skipped where its device is missing."""

import pytest
import torch

import steering
import trainer
from benchmarks.baselines import plain_score
from jobs import api
from steering.passes.decoder import Decoder
from steering.passes.selection import for_recording, for_training
from tests.steering.model.test_hooks import style_for
from tests.steering.passes.test_decoder import LAYERS, MODELS, one_at_a_time, rows_for
from tests.tiny import SENTENCES, roughened, tiny_lm
from tests.trainer.test_engine import FEW, by_text
from tests.trainer.test_refining import PROMPTS, letters, states_after
from trainer.recipes import FAST

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(params=["cuda", "mps"])
def device(request):
    if not getattr(torch, request.param).is_available():
        pytest.skip(f"no {request.param} device")
    return request.param


@pytest.mark.parametrize("dtype", DTYPES)
def test_it_trains_records_and_steers(lm, device, dtype):
    lm.model.to(device, dtype)
    results = list(trainer.train(lm, FEW))
    assert all(r.exact and r.vector.is_cpu and r.vector.dtype == torch.float32 for r in results)
    for r in results:
        loss, _ = plain_score(lm.model, r.layers, r.start_ids, r.token_ids, r.vector.to(device))
        assert r.loss == pytest.approx(loss.item(), abs=0.01 if dtype == torch.float32 else 2)
    plain = steering.generate(lm, "hi", max_new_tokens=8)
    with steering.style_vectors(steering.record(lm, FEW))["positive"].apply(lm.model, strength=20):
        assert steering.generate(lm, "hi", max_new_tokens=8) != plain


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("model", MODELS)
def test_every_family_keeps_its_fast_paths(model, device, dtype):
    kind, changes, path = MODELS[model]
    lm = tiny_lm(kind, **{**changes, "initializer_range": 0.05})
    lm.model.to(device, dtype)
    assert for_training(lm, LAYERS, FAST.sparsity).passes.name == ("packed" if path == "packed" else "general")
    assert Decoder(lm).path.name == path
    assert for_recording(lm, LAYERS).passes.is_packed == (path == "packed")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("model", MODELS)
def test_long_rows_pass_the_self_check_too(model, device, dtype, monkeypatch):
    monkeypatch.setattr("steering.passes.packed.attention.SHORT", 0)
    test_every_family_keeps_its_fast_paths(model, device, dtype)


@pytest.mark.parametrize("model", MODELS)
def test_a_batchs_answers_are_those_of_each_row_alone_on_the_cpu(model, device):
    lm = roughened(tiny_lm(MODELS[model][0], **MODELS[model][1]))
    prompts, vectors = rows_for(lm)
    expected = one_at_a_time(lm, prompts, vectors)
    lm.model.to(device)
    assert Decoder(lm).answers(prompts, LAYERS, vectors, 12) == expected


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_training_gives_the_same_vectors_each_time(kind, device):
    lm = tiny_lm(kind)
    lm.model.to(device, torch.bfloat16)
    first, second = ([result.vector for result in trainer.train(lm, SENTENCES, max_steps=8)] for _ in range(2))
    assert torch.equal(torch.stack(first), torch.stack(second))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_refining_raises_the_reward_and_goes_on_from_a_state_to_the_same_result(kind, device):
    lm = tiny_lm(kind, initializer_range=0.05)
    style = style_for(lm, (3, 4, 5))
    lm.model.to(device, torch.bfloat16)
    states = states_after(None, lm)
    assert torch.equal(states_after(states[0], lm)[-1].vector, states[-1].vector)
    assert trainer.refine(lm, style, reward=letters, prompts=PROMPTS).metadata["improved"] == "true"


def test_the_commands_train_refine_compare_and_steer(stylevec, model_dir, corpus_csv, device, tmp_path):
    run, prompts = tmp_path / "run", tmp_path / "prompts.txt"
    prompts.write_text("our room\nher talk")
    flags = ["--model", model_dir, "--max-new-tokens", 4, "--device", device]
    comparison = ["--prompts", prompts, "--embedding-model", model_dir]
    assert f"on {device}" in stylevec("run", corpus_csv, "--out", run, "--limit", 24, *flags, *comparison).err
    assert {"trained", "activation", "refined"} <= set(api.results(run).method)
    style = ["--vector", run / "styles/refined/negative.safetensors", "--strength", 30]
    assert stylevec("generate", "hi", *flags, *style).out != stylevec("generate", "hi", *flags).out


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no cuda device")
def test_a_batch_that_really_does_not_fit_is_halved_and_no_sentence_is_lost(caplog):
    lm = tiny_lm(intermediate_size=4096)
    lm.model.cuda()
    sentences = [(f"{one}, {other}", label) for one, label in SENTENCES for other, _ in SENTENCES[:12]]
    expected = by_text(trainer.train(lm, sentences, max_steps=1, batch_tokens=16384))
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + (300 << 20)
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        found = by_text(trainer.train(lm, sentences, max_steps=1, batch_tokens=16384))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Out of memory" in caplog.text and found.keys() == expected.keys()
    assert [found[text].loss for text in expected] == pytest.approx([own.loss for own in expected.values()], rel=0.01)
