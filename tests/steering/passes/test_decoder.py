import pytest
import torch

from steering.model.continuation import continue_rows
from steering.model.hooks import adding
from steering.model.prompts import prompt_ids
from steering.passes.decoder import Decoder
from tests.tiny import tiny_lm

PROMPTS = ["the soup was", "our room was so good and my coat was a mess", "the band", "the soup was", "a day out was"]
LAYERS = [2, 3]
MODELS = {
    "llama": {},
    "gpt2": {},
    "gpt_neox": {},
    "mistral": {"sliding_window": 6},
    "gemma2": {"sliding_window": 6, "head_dim": 32, "tie_word_embeddings": False},
}


def rows_for(lm, template=None):
    vectors = 3 * torch.randn(3, len(LAYERS), lm.width, generator=torch.Generator().manual_seed(1))
    return [prompt_ids(lm, prompt, template) for prompt in PROMPTS], vectors[[0, 1, 0, 2, 1]]


def one_at_a_time(lm, prompts, vectors):
    answers = []
    for prompt, vector in zip(prompts, vectors, strict=True):
        with adding(lm.model, LAYERS, vector):
            answers += continue_rows(lm, [prompt], 12)
    return answers


@pytest.mark.parametrize("kind", MODELS)
def test_a_shared_batch_gives_the_answers_of_each_row_alone(kind):
    lm = tiny_lm(kind, **MODELS[kind])
    prompts, vectors = rows_for(lm)
    lm.model.generation_config.eos_token_id = [1, one_at_a_time(lm, prompts, vectors)[0][-1]]  # so that rows end early
    expected = one_at_a_time(lm, prompts, vectors)

    decoder = Decoder(lm)

    assert decoder.has_shortcuts
    assert len(set(map(len, expected))) > 1
    assert decoder.answers(prompts, LAYERS, vectors, 12) == expected


def test_prompts_with_nothing_in_common_are_answered_too(lm):
    prompts, vectors = rows_for(lm, template="none")
    assert Decoder(lm).answers(prompts, LAYERS, vectors, 12) == one_at_a_time(lm, prompts, vectors)


@pytest.mark.parametrize("has_shortcuts", [True, False])
def test_losses_are_those_of_the_models_own_forward_pass(lm, has_shortcuts):
    prompt, answers = prompt_ids(lm, "the soup"), [[5], [9, 200, 31, 7], [300, 12]]
    decoder = Decoder(lm)
    decoder.has_shortcuts = has_shortcuts

    expected = [
        lm.model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss.item()
        for answer in answers
    ]

    assert decoder.losses(prompt, answers) == pytest.approx(expected, rel=1e-3)
    assert not any("forward" in vars(module) for module in lm.model.modules())


def test_a_model_whose_rows_do_not_survive_the_shortcuts_gets_the_plain_way(lm, caplog):
    def by_place_in_the_batch(_, __, output):
        return output * (1 - 2 * (torch.arange(len(output)) == 2))[:, None, None]

    lm.model.get_input_embeddings().register_forward_hook(by_place_in_the_batch)
    prompts, vectors = rows_for(lm)

    decoder = Decoder(lm)

    assert "plain, slower" in caplog.text
    with adding(lm.model, LAYERS, vectors):
        expected = continue_rows(lm, prompts, 12)
    assert decoder.answers(prompts, LAYERS, vectors, 12) == expected
