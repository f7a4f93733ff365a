"""Reading a style with its vector, and taking it out."""

from dataclasses import replace

import pytest
import torch

import steering
from steering import InputError, StyleVector
from steering.model.continuation import continue_rows
from steering.model.hooks import residuals
from steering.passes.answers import Answers
from steering.passes.decoder import PlainDecoder
from steering.passes.packed.decoder import PackedDecoder
from tests.tiny import SENTENCES, roughened, tiny_lm

IDS = torch.tensor([[1, 40, 41, 42, 43, 44]])


@pytest.fixture
def style(lm):
    return StyleVector(model=lm.name, label="warm", method="mine", layers=(1, 3), vector=torch.randn(2, lm.width))


def along(lm, style):
    """[position, layer]"""
    return (residuals(lm.model, IDS, style.layers)[0] * torch.nn.functional.normalize(style.vector, dim=-1)).sum(-1)


def test_ablation_leaves_none_of_the_direction_and_a_strength_is_the_share_taken_out(lm, style):
    before = along(lm, style)
    with style.apply(lm.model, mode="ablate"):
        assert along(lm, style).abs().max() < 1e-5 * before.abs().max()
    with style.apply(lm.model, 0.25, mode="ablate"):
        torch.testing.assert_close(along(lm, style)[:, 0], 0.75 * before[:, 0])


def test_a_cap_takes_out_only_what_passes_its_threshold(lm, style):
    before = along(lm, style)[:, 0]
    length = style.vector[0].norm()
    style = replace(style, baseline=(float(before.median() - 0.5 * length), 0.0))
    with style.apply(lm.model, mode="cap", threshold=0.5):
        torch.testing.assert_close(along(lm, style)[:, 0], before.clamp(max=before.median()), atol=1e-5, rtol=0)


@pytest.mark.parametrize("answer_only", [False, True])
@pytest.mark.parametrize("mode", ["ablate", "cap"])
def test_the_packed_path_removes_as_the_models_own_does(lm, style, mode, answer_only):
    edits = torch.stack([style.edits(strength, mode) for strength in (1.0, 0.0)])
    logits = []
    for path in (PackedDecoder(lm), PlainDecoder(lm)):
        answers = Answers(2, (), 4, keep_logits=True)
        with torch.inference_mode():
            path.answer([IDS[0].tolist()] * 2, style.layers, edits, answers, answer_only)
        logits.append(torch.stack([torch.stack(row) for row in answers.logits]))
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)
    assert (logits[0][0] - logits[0][1]).abs().max() > 1e-3


@pytest.mark.parametrize("options", [{"mode": "project"}, {"mode": "ablate", "strength": -1}, {"threshold": 1}])
def test_a_use_that_means_nothing_is_refused(lm, style, options):
    with pytest.raises(InputError):
        style.apply(lm.model, **options)


def test_a_vector_is_used_as_was_recommended_and_so_are_sums(lm, style):
    def answer_logits(vector, *arguments, **options):
        with vector.apply(lm.model, *arguments, **options):
            return lm.model(IDS).logits

    advised = replace(style, recommended_strength=0.25, answer_only=True)
    assert torch.equal(answer_logits(advised), answer_logits(style, 0.25, answer_only=True))
    assert torch.equal(answer_logits(advised + advised), answer_logits(style, 0.5, answer_only=True))
    assert torch.equal(answer_logits(2 * advised - advised), answer_logits(style, 1.75, answer_only=True))
    with pytest.raises(InputError, match="no usable strength"):
        replace(style, usable=False).apply(lm.model)


def test_scores_are_projections_in_the_order_of_the_texts(lm):
    activations = sorted(steering.record(lm, SENTENCES[:16]), key=lambda item: int(item.id))
    style = steering.style_vectors(activations)["positive"]
    found = steering.score(lm, [text for text, _ in SENTENCES[:16]], style, pooling="last")

    expected = torch.stack([(item.vector * style.vector).sum() for item in activations]) / style.vector.square().sum()
    scores = torch.tensor([item.score for item in found])
    torch.testing.assert_close(scores - scores[0], expected - expected[0], atol=1e-4, rtol=1e-4)
    assert [("".join(item.tokens), item.token_scores[-1]) for item in found] == [
        (item.text, item.score) for item in found
    ]


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "top_p": 0.9, "temperature": 0.8, "repetition_penalty": 1.3}]
)
def test_generate_on_the_packed_decoder_gives_transformers_answer(style, options):
    lm = roughened(tiny_lm())
    with style.apply(lm.model, 0.1), style.apply(lm.model, 0.2):
        torch.manual_seed(0)
        answer = steering.generate(lm, IDS[0].tolist(), max_new_tokens=12, **options)
        torch.manual_seed(0)
        [expected] = continue_rows(lm, IDS.tolist(), 12, **options)
    assert lm.kept_decoder and answer == lm.tokenizer.decode(expected, skip_special_tokens=True)


def test_generate_notices_weights_that_were_changed_in_place(lm):
    first = steering.generate(lm, "the soup", max_new_tokens=8)
    for weight in lm.model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    assert (
        steering.generate(lm, "the soup", max_new_tokens=8)
        == steering.generate(lm, "the soup", max_new_tokens=8, num_beams=1)
        != first
    )
