from dataclasses import replace

import pytest
import torch

from steering.model.start import residual_rms
from trainer.objective import Score
from trainer.plan import Plan, make_plan
from trainer.recipes import FAST, PAPER
from trainer.update import TrainingState, adam_step, initial_state, update_best

WIDTH = 512


def plan_for(recipe, **changes):
    return replace(Plan(recipe, (1, 2), (0,), (0.1, 0.4), max_loss=5, max_steps=3, seed=0), **changes)


def judged(plan, state, losses, exact):
    return update_best(plan, state, Score(torch.tensor(losses), torch.tensor(exact), gradient=None))


@pytest.mark.parametrize("recipe", [FAST, PAPER])
def test_while_the_loss_falls_the_rule_is_adam_with_a_step_for_each_layer(recipe):
    plan, dice = plan_for(recipe), torch.Generator().manual_seed(0)
    state = initial_state(plan, "text", WIDTH)
    layers = [vector.clone() for vector in state.vector[0]]
    groups = [{"params": [layer], "lr": step} for layer, step in zip(layers, plan.step_sizes, strict=True)]
    adam = torch.optim.Adam(groups, betas=recipe.betas)
    for loss in (9.0, 8.0, 7.0, 6.0):
        gradient = torch.randn(1, 2, WIDTH, generator=dice)
        state = adam_step(plan, state, torch.tensor([loss]), gradient)
        layers[0].grad, layers[1].grad = gradient[0]
        adam.step()
    torch.testing.assert_close(state.vector[0], torch.stack(layers), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("recipe", "strides"), [(FAST, [1, 0.5, 0.25, 0.3125]), (PAPER, [1, 1, 1, 1])])
def test_a_row_whose_loss_rises_backs_off_alone_and_then_regains_its_stride(recipe, strides):
    plan = plan_for(recipe)
    state = TrainingState.stacked([initial_state(plan, "text", WIDTH)] * 2)
    for losses, stride in zip(([9.0, 9.0], [20.0, 8.0], [30.0, 7.0], [10.0, 6.0]), strides, strict=True):
        before, state = state.vector, adam_step(plan, state, torch.tensor(losses), torch.ones(2, 2, WIDTH))
        assert (before - state.vector)[:, 0, 0].tolist() == pytest.approx([0.1 * stride, 0.1], rel=1e-3)


@pytest.mark.parametrize(("recipe", "ends"), [(FAST, [True, False, False]), (PAPER, [True, True, False])])
def test_fast_stops_when_exact_and_under_the_limit_and_paper_when_exact(recipe, ends):
    plan = plan_for(recipe)
    state = TrainingState.stacked([initial_state(plan, "text", WIDTH)] * 3)
    assert judged(plan, state, [4.9, 5.0, 1.0], [True, True, False])[1].tolist() == ends


def test_at_the_step_limit_a_row_ends_with_its_best_vector():
    plan = plan_for(FAST)
    state, vectors = initial_state(plan, "text", WIDTH), []
    for loss in (30.0, 8.0, 12.0, 40.0):
        vectors.append(state.vector)
        state, ended = judged(plan, state, [loss], [False])
        assert ended.item() == (len(vectors) == 4)
        state = adam_step(plan, state, torch.tensor([loss]), torch.ones(1, 2, WIDTH))
    assert state.best_loss.item() == 8
    assert torch.equal(state.best_vector, vectors[1])


def test_the_papers_start_is_small_and_seeded_by_sentence_and_the_fast_one_is_zero():
    def start(recipe, text, seed):
        return initial_state(plan_for(recipe, seed=seed), text, WIDTH).vector

    assert not start(FAST, "a", 0).any()
    assert start(PAPER, "a", 0).std().item() == pytest.approx((2 / (WIDTH + 1)) ** 0.5, rel=0.1)
    assert torch.equal(start(PAPER, "a", 0), start(PAPER, "a", 0))
    assert not torch.equal(start(PAPER, "a", 0), start(PAPER, "b", 0))
    assert not torch.equal(start(PAPER, "a", 0), start(PAPER, "a", 1))


def test_the_fast_step_shrinks_with_the_number_of_layers_and_the_papers_does_not(lm):
    def share(recipe, layers):
        return make_plan(lm, recipe, layers).step_sizes[0] / (residual_rms(lm, [0])[0] if recipe == "fast" else 1)

    assert [share("fast", range(count)) for count in (1, 3, 6)] == pytest.approx([0.296, 0.13, 0.077], abs=1e-3)
    assert share("paper", [0]) == share("paper", range(6)) == 0.01
