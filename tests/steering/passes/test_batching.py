import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from steering import InputError
from steering.model.sentences import Sentence
from steering.passes.batching import Batcher, Lockstep, sorted_windows

LENGTHS = st.lists(st.integers(1, 40), max_size=30)


def batches(groups, budget, **options):
    """Each item is its own count of tokens."""
    return list(Batcher(groups, int, budget, **options).map(list))


@settings(derandomize=True)
@given(LENGTHS, LENGTHS, st.integers(1, 100))
def test_batches_keep_the_order_and_the_budget_and_what_is_left_is_cut_alike(first, second, budget):
    found = batches([first, second], budget, most_rows=5)
    assert [length for batch in found for length in batch] == first + second
    assert all(len(batch) == 1 or (len(batch) * max(batch) <= budget and len(batch) <= 5) for batch in found)
    if first:
        assert batches([first[len(found[0]) :], second], budget, most_rows=5) == found[1:]


@pytest.mark.parametrize(("is_packed", "taken"), [(True, 11), (False, 5)])
def test_a_long_row_among_short_ones_costs_the_packed_path_only_the_padding_of_attention(is_packed, taken):
    assert len(Batcher([[2] * 50], int, 60, is_packed=is_packed).take(beside=[10])) == taken


def test_a_gpus_larger_batches_are_sorted_in_larger_windows():
    sentences = [Sentence(str(place), "", "", [5] * length) for place, length in enumerate([9, 1] * 10_000)]
    on_cpu, on_gpu = (next(sorted_windows(sentences, torch.device(kind))) for kind in ("cpu", "cuda"))
    assert [len(sentence.token_ids) for sentence in on_cpu] == [1] * 2048 + [9] * 2048
    assert len(on_gpu) == 16384


def at_most_three(batch):
    if len(batch) > 3:
        raise torch.OutOfMemoryError
    return batch


def test_the_budget_halves_until_a_batch_fits_and_no_item_is_lost():
    assert list(Batcher([range(12)], lambda _: 1, 100).map(at_most_three)) == [[n, n + 1, n + 2] for n in (0, 3, 6, 9)]


def test_a_process_in_lockstep_cannot_retry_and_other_errors_pass():
    with pytest.raises(InputError, match="smaller --batch-tokens"):
        list(Batcher([range(12)], lambda _: 1, 100, lockstep=Lockstep(bool)).map(at_most_three))
    with pytest.raises(ZeroDivisionError):
        list(Batcher([range(12)], lambda _: 1, 100).map(lambda _: 1 / 0))


def test_a_queue_of_several_budgets_falls_to_half_of_one_when_memory_runs_out():
    sizes = []

    def work(batch):
        sizes.append(len(batch))
        if len(sizes) == 1:
            raise MemoryError

    Batcher([range(12)], lambda _: 1, budget=4, queue=3).run(work)

    assert sizes == [12, 2, 2, 2, 2, 2, 2]
