import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from steering.passes.cross_entropy import CrossEntropy
from steering.passes.sparsity import Sparsity


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    vocabulary=st.integers(2, 700),
    most=st.integers(1, 12),
    spread=st.sampled_from([0.1, 1, 8]),
    seed=st.integers(0, 99),
)
def test_losses_are_exact_and_the_sparse_gradient_is_the_rule_for_any_vocabulary(vocabulary, most, spread, seed):
    dice = torch.Generator().manual_seed(seed)
    logits, targets = (
        spread * torch.randn(5, vocabulary, generator=dice),
        torch.randint(vocabulary, [5], generator=dice),
    )
    loss = CrossEntropy(logits.clone(), targets)
    torch.testing.assert_close(loss.losses, torch.nn.functional.cross_entropy(logits, targets, reduction="none"))
    assert torch.equal(loss.is_first_choice, logits.argmax(dim=1) == targets)

    is_target = torch.nn.functional.one_hot(targets, vocabulary)
    rivals = logits.double().softmax(dim=1) * (1 - is_target)
    ranked = rivals.sort(descending=True).values
    floor = ranked[:, [min(most, vocabulary - 1)]].clamp(0.003 * ranked[:, :1], 0.999 * ranked[:, :1])
    few = (rivals - floor).relu().where(rivals > ranked[:, [min(most, vocabulary - 1)]], 0)
    expected = rivals.sum(1, True) * (few / few.sum(1, True) - is_target)
    found = loss.dense_grad(torch.tensor([0, 3]), Sparsity(0.003, most))
    torch.testing.assert_close(found, expected[[0, 3]].float(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_logits_that_are_all_equal_keep_a_bounded_number_of_rivals_and_a_tie_is_no_win(dtype):
    loss = CrossEntropy(torch.zeros(2, 150_001, dtype=dtype), torch.tensor([0, 150_000]))
    tokens, grad = loss.sparse_grad(torch.arange(2), Sparsity(0.003, 64))
    assert [len(set(row)) for row in tokens.tolist()] == [65, 65]
    torch.testing.assert_close(grad, torch.tensor([[1 / 64] * 64 + [-1]] * 2))
    assert not loss.is_first_choice.any()
