"""Every way through a model gives the loss and the gradient of a plain loop on one sentence."""

from dataclasses import replace

import pytest
import torch

from benchmarks.baselines import plain_score, steered
from steering.passes.general import PlainModel, SplitModel
from steering.passes.packed import PackedModel, head, linear
from tests.tiny import tiny_lm
from trainer.objective import score, teacher_forced
from trainer.recipes import FAST, make_plan

TEXTS = ["the", "this film was a joy", "the old road was very sad and so bad", "my coat"]
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
FAMILY = [
    ("llama", {}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "num_key_value_heads": 4}),
    ("llama", {"head_dim": 16, "num_key_value_heads": 1, "rope_parameters": LLAMA3_ROPE}),
    ("mistral", {}),
    ("qwen2", {}),
]


def roughened(lm):
    """A new model's norms are all ones and its biases zeros, which would hide a mistake in either."""
    with torch.no_grad():
        for weight in lm.model.parameters():
            if weight.ndim == 1:
                weight += 0.3 * torch.randn_like(weight)
    return lm


def scored(way, lm, layers, cutoff=0.0):
    plan = replace(make_plan(lm, layers=layers), recipe=replace(FAST, rival_cutoff=cutoff))
    model, sentences = way(lm, plan.layers), lm.encode(TEXTS)
    vectors = 3 * torch.randn(len(TEXTS), len(layers), lm.width, generator=torch.Generator().manual_seed(1))
    prefix = model.prefix_states(teacher_forced(plan.start_ids, sentences))
    return plan, sentences, vectors, score(model, plan, sentences, prefix, vectors)


def assert_equals_plain_loop(way, lm, layers):
    plan, sentences, vectors, found = scored(way, lm, layers)
    rows = [0, 2, 3]
    for row, gradient in zip(rows, found.gradient(rows), strict=True):
        vector = vectors[row].requires_grad_()
        loss, exact = plain_score(lm.model, layers, plan.start_ids, sentences[row], vector)
        [expected] = torch.autograd.grad(loss, vector)
        assert (found.loss[row].item(), found.exact[row].item()) == (pytest.approx(loss.item(), rel=1e-4), exact)
        assert (gradient - expected).norm() < 1e-3 * expected.norm()


@pytest.fixture(autouse=True)
def uneven_pieces(monkeypatch):
    monkeypatch.setattr(head, "PIECE", 100)


@pytest.mark.parametrize("way", [PlainModel, SplitModel, PackedModel])
@pytest.mark.parametrize("layers", [[0], [1, 4], [2, 3, 4], [5]])
def test_loss_and_unapproximated_gradient_equal_the_plain_loops(way, layers):
    assert_equals_plain_loop(way, roughened(tiny_lm()), layers)


@pytest.mark.parametrize("has_onednn", {linear.HAS_ONEDNN, False})
@pytest.mark.parametrize(("kind", "changes"), FAMILY)
def test_the_fused_path_is_right_for_its_whole_family(kind, changes, has_onednn, monkeypatch):
    monkeypatch.setattr(linear, "HAS_ONEDNN", has_onednn)
    lm = roughened(tiny_lm(kind, **changes))
    assert PackedModel.fits(lm)
    assert_equals_plain_loop(PackedModel, lm, [1, 2])


@pytest.mark.parametrize("way", [PlainModel, SplitModel, PackedModel])
@pytest.mark.parametrize("cutoff", [FAST.rival_cutoff, 0.2])
def test_the_cutoff_is_one_rule_on_every_path_and_leaves_the_loss_alone(way, cutoff, lm):
    plan, sentences, vectors, found = scored(way, lm, [2, 3], cutoff)
    unapproximated = scored(way, lm, [2, 3])[-1]
    assert torch.equal(found.loss, unapproximated.loss)

    vector, targets = vectors[2].requires_grad_(), torch.tensor(sentences[2])
    with steered(lm.model, plan.layers, vector):
        logits = lm.model(torch.tensor([[*plan.start_ids, *sentences[2][:-1]]])).logits[0, -len(targets) :]
    is_target = torch.nn.functional.one_hot(targets, logits.shape[1])
    rivals = logits.detach().softmax(1) * (1 - is_target)
    few = (rivals - cutoff * rivals.amax(1, keepdim=True)).relu()
    [expected] = torch.autograd.grad(logits, vector, rivals.sum(1, True) * (few / few.sum(1, True) - is_target))
    [gradient] = found.gradient([2])
    assert (gradient - expected).norm() < 2e-4 * expected.norm() < (gradient - unapproximated.gradient([2])).norm()
