"""Every way through a model gives the loss and the gradient of a plain loop on one sentence."""

from dataclasses import replace

import pytest
import torch

from benchmarks.baselines import plain_score, steered
from steering.model.sentences import Sentence
from steering.passes import head, products
from steering.passes.cross_entropy import Distribution
from steering.passes.general import GeneralModel, PlainModel
from steering.passes.packed.families import FAMILIES, why_not_packed
from steering.passes.packed.model import PackedModel
from steering.passes.sparsity import EXACT, Sparsity
from tests.steering.test_architectures import MODELS
from tests.tiny import VARIANTS, roughened, tiny_lm
from trainer.objective import score, teacher_forced
from trainer.plan import make_plan
from trainer.recipes import FAST

TEXTS = ["the", "this film was a joy", "the old road was very sad and so bad", "my coat"]


def scored(way, lm, layers, sparsity=EXACT, texts=TEXTS, size=3):
    plan = replace(make_plan(lm, layers=layers), recipe=replace(FAST, sparsity=sparsity))
    passes, sentences = way(lm, plan.layers), lm.encode(texts)
    vectors = torch.randn(len(texts), len(layers), lm.width, generator=torch.Generator().manual_seed(1))
    vectors *= torch.as_tensor(size).view(-1, 1, 1)
    started = [Sentence("", "", "", tokens, plan.start_ids) for tokens in sentences]
    prefix_states = passes.prefill(teacher_forced(started)).prefix_states
    return plan, sentences, vectors, score(passes, plan, started, prefix_states, vectors)


def assert_equals_plain_loop(way, lm, layers, **options):
    plan, sentences, vectors, found = scored(way, lm, layers, **options)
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


@pytest.mark.parametrize("way", [PlainModel, GeneralModel, PackedModel])
@pytest.mark.parametrize("layers", [[0], [1, 4], [2, 3, 4], [5]])
def test_loss_and_unapproximated_gradient_equal_the_plain_loops(way, layers):
    assert_equals_plain_loop(way, roughened(tiny_lm()), layers)


@pytest.mark.parametrize("kind", ["gpt2", "cohere", "granite", "gemma2", "opt", "qwen3_moe"])
def test_the_general_path_is_right_whatever_a_model_does_to_its_logits_and_its_rows(kind):
    assert_equals_plain_loop(GeneralModel, roughened(tiny_lm(kind, **MODELS[kind])), [1, 2])


def test_every_family_has_a_tiny_model():
    assert {kind for kind, _ in VARIANTS.values()} == FAMILIES.keys()


@pytest.mark.parametrize("has_onednn", {products.has_onednn(), False})
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_packed_path_is_right_for_every_family(variant, has_onednn, monkeypatch):
    monkeypatch.setattr(products, "has_onednn", lambda: has_onednn)
    monkeypatch.setattr("steering.passes.linear.PREPACK_ROWS", 0)
    kind, changes = VARIANTS[variant]
    lm = roughened(tiny_lm(kind, **changes))
    assert why_not_packed(lm.model) is None
    assert_equals_plain_loop(PackedModel, lm, [1, 2])


def test_rows_that_share_a_prefix_on_their_first_step_each_get_their_own_loss_and_gradient(lm):
    texts = ["the soup was so good", "the soup was so bad", "the soup", "the soup was so good"]
    assert_equals_plain_loop(PackedModel, lm, [1, 2], texts=texts, size=[0.0, 0.0, 0.0, 3.0])


@pytest.mark.parametrize(
    ("way", "variant"),
    [
        (GeneralModel, "llama"),
        (GeneralModel, "gemma2"),
        (PlainModel, "gemma2"),
        *((PackedModel, own) for own in VARIANTS),
    ],
)
def test_the_gradient_toward_a_teacher_is_that_of_the_divergence_also_over_shared_tokens(way, variant):
    kind, changes = VARIANTS[variant]
    passes, random = way(lm := roughened(tiny_lm(kind, **changes)), [1, 2]), torch.Generator().manual_seed(1)
    rows, targets = [[5, 6, 7, 8], [5, 6, 7], [5, 6, 9, 10, 11], [5, 6, 7]], [[7, 8, 9], [7, 3], [9, 10, 11, 4], [2]]
    vectors, odds = torch.randn(2, 2, lm.width, generator=random)[[0, 0, 0, 1]], torch.randn(10, 384, generator=random)
    probabilities, tokens = (3 * odds).softmax(dim=1).sort(descending=True)
    scores = passes.score(rows, passes.prefill(rows).prefix_states, vectors, targets, EXACT)
    found = scores.gradient_toward(Distribution(tokens, probabilities))

    shift, logits = torch.zeros(2, lm.width, requires_grad=True), []
    for row, own, vector in zip(rows, targets, vectors, strict=True):
        with steered(lm.model, [1, 2], vector + shift):
            logits.append(lm.model(torch.tensor([row])).logits[0, -len(own) :])
    (-torch.cat(logits).log_softmax(dim=1).gather(1, tokens) * probabilities).sum().backward()
    assert (found - shift.grad).norm() < 1e-3 * shift.grad.norm()


def test_a_model_that_agrees_with_its_teachers_likeliest_tokens_has_no_gradient(lm):
    passes, rows, vectors = PackedModel(lm, [1, 2]), [[5, 6, 7]], torch.zeros(1, 2, lm.width)
    logits, tokens = lm.model(torch.tensor(rows)).logits[0, -1:].detach().topk(4)

    def size(probabilities):
        scores = passes.score(rows, passes.prefill(rows).prefix_states, vectors, [[int(tokens[0, 2])]], EXACT)
        return scores.gradient_toward(Distribution(tokens, probabilities)).norm()

    assert size(logits.softmax(dim=1)) < 1e-3 * size(logits.softmax(dim=1).flip(1))


@pytest.mark.parametrize("way", [PlainModel, GeneralModel, PackedModel])
@pytest.mark.parametrize("sparsity", [FAST.sparsity, Sparsity(0.003), Sparsity(0.2), Sparsity(0.001, 3)])
@pytest.mark.parametrize("variant", ["llama", "gemma2"])  # whose capped logits are flat, so that many rivals count
def test_sparsity_is_one_rule_on_every_path_and_leaves_the_loss_alone(way, sparsity, variant):
    lm = tiny_lm(VARIANTS[variant][0], **VARIANTS[variant][1])
    plan, sentences, vectors, found = scored(way, lm, [2, 3], sparsity)
    unapproximated = scored(way, lm, [2, 3])[-1]
    assert torch.equal(found.loss, unapproximated.loss)

    vector, targets = vectors[2].requires_grad_(), torch.tensor(sentences[2])
    with steered(lm.model, plan.layers, vector):
        logits = lm.model(torch.tensor([[*plan.start_ids, *sentences[2][:-1]]])).logits[0, -len(targets) :]
    is_target = torch.nn.functional.one_hot(targets, logits.shape[1])
    rivals = logits.detach().softmax(1) * (1 - is_target)
    ranked = rivals.sort(descending=True).values
    few = (rivals - torch.maximum(sparsity.cutoff * ranked[:, :1], ranked[:, [sparsity.max_rivals or -1]])).relu()
    [expected] = torch.autograd.grad(logits, vector, rivals.sum(1, True) * (few / few.sum(1, True) - is_target))
    [gradient] = found.gradient([2])
    assert (gradient - expected).norm() < 2e-4 * expected.norm() < (gradient - unapproximated.gradient([2])).norm()
