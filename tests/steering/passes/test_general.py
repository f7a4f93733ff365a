"""What the general path spares a model that it knows nothing of."""

import threading
from contextvars import Context

import torch
from torch.utils.flop_counter import FlopCounterMode

from steering.passes.general import GeneralModel, PlainModel
from steering.passes.linear import FrozenLinear
from tests.steering.test_architectures import HYBRID
from tests.tiny import tiny_lm
from trainer.recipes import FAST

ROWS = [[5, 6, 7, 8, 9, 10, 11], [5, 6, 12], [5, 6, 13, 14]]


def step(passes, chosen):
    states, targets = passes.prefill(ROWS).prefix_states, [row[1:] for row in ROWS]
    return passes.score(ROWS, states, torch.ones(3, 1, 128), targets, FAST.sparsity).gradient(chosen)


def test_products_see_no_padding_a_shared_beginning_once_and_going_back_no_finished_row():
    forward, backward = [], []

    class Counting(FrozenLinear):
        def forward(self, x):
            forward.append(len(x))
            return super().forward(x)

        def backward(self, grad):
            backward.append(len(grad))
            return super().backward(grad)

    step(passes := GeneralModel(tiny_lm("gpt2"), [1], Counting), [0])  # the first step probes the model too
    forward.clear(), backward.clear()
    step(passes, [1, 2])
    assert (forward, backward) == ([10] * 2 * 4 + [14] * 4 * 4, [7] * 4 * 4)


def test_a_recurrent_layer_does_not_pad_a_short_row_to_its_chunk():
    lm = tiny_lm("qwen3_5_text", **HYBRID)
    lm.model.requires_grad_(False)

    def scans(passes):
        with FlopCounterMode(display=False) as counter:
            passes.prefill(ROWS)
        return counter.get_flop_counts()["Global"][torch.ops.aten.bmm]

    assert scans(GeneralModel(lm, [1])) < scans(PlainModel(lm, [1])) / 10


def test_another_thread_has_the_model_as_it_is_in_the_middle_of_a_step():
    lm, ids, seen = tiny_lm("gpt2"), torch.tensor([[20, 21, 22]]), []
    expected, main = lm.model(ids).logits, threading.current_thread()

    def meanwhile(*_):
        if threading.current_thread() is main:
            other = threading.Thread(target=lambda: seen.append(lm.model(ids).logits))
            Context().run(other.start)  # as if it had been started before
            other.join()

    with lm.model.transformer.ln_f.register_forward_hook(meanwhile):
        step(GeneralModel(lm, [1]), [0])
    torch.testing.assert_close(seen[-1], expected, atol=1e-3, rtol=0)
