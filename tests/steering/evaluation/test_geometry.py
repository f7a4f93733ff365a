import pytest
import torch

from steering import StyleVector
from steering.evaluation.baselines import contrast_vectors, random_like
from steering.evaluation.geometry import SETTLED_COSINE, cosine, sentences_to_settle
from steering.model.hooks import residuals


def style(layers, rows):
    return StyleVector(label="a", method="m", model="x", layers=layers, vector=torch.tensor(rows))


def test_a_cosine_is_over_the_shared_layers():
    first = style((1, 2), [[9.0, 9.0], [1.0, 0.0]])
    assert cosine(first, style((2, 3), [[1.0, 1.0], [5.0, -5.0]])) == pytest.approx(0.5**0.5)
    assert cosine(first, style((4,), [[1.0, 1.0]])) is None


def test_the_estimated_count_of_sentences_does_settle_a_noisy_mean():
    generator, signal = torch.Generator().manual_seed(0), torch.full((4000,), 0.1)

    def mean_of(count):
        return signal + torch.randn(count, 4000, generator=generator).mean(dim=0)

    enough = sentences_to_settle(float(torch.cosine_similarity(mean_of(50), mean_of(50), dim=0)), 100)

    assert torch.cosine_similarity(mean_of(enough), signal, dim=0) == pytest.approx(SETTLED_COSINE, abs=0.02)
    assert sentences_to_settle(-0.02, 100) is None


def test_a_contrast_vector_is_one_texts_activation_minus_the_others(lm):
    love, hate = (residuals(lm.model, torch.tensor([[0, *ids]]), [2, 3])[0, -1] for ids in lm.encode(["love", "hate"]))
    styles = contrast_vectors(lm, {"warm": "love", "cold": "hate"}, [2, 3], [0])
    torch.testing.assert_close(styles["warm"].vector, love - hate, rtol=1e-3, atol=1e-2)


def test_a_random_vector_has_the_same_norm_at_each_layer_and_another_direction():
    vector = torch.ones(2, 500) * torch.tensor([[1.0], [7.0]])
    noise = random_like(vector, "a prompt")

    torch.testing.assert_close(noise.norm(dim=1), vector.norm(dim=1))
    assert torch.cosine_similarity(noise, vector).abs().max() < 0.2
    assert torch.equal(noise, random_like(vector, "a prompt"))
    assert not torch.equal(noise, random_like(vector, "another"))
