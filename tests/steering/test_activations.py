import pytest
import torch

import steering
from steering import InputError, LanguageModel
from steering.model.start import start_context
from tests.memory import short_of_memory
from tests.tiny import SENTENCES, tiny_lm

SHORT, LONG = ("the soup", "a"), ("the old road was very sad and so bad", "b")


def by_text(activations):
    return {activation.text: activation.vector for activation in activations}


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_a_short_and_a_long_text_give_the_models_own_activations_alone_and_together(kind, pooling):
    lm, layers = tiny_lm(kind), [1, 3]
    start = start_context(lm, layers)
    together = by_text(steering.record(lm, [LONG, SHORT], layers=layers, pooling=pooling))
    for sentence, length in ((SHORT, 2), (LONG, 9)):
        [alone] = steering.record(lm, [sentence], layers=layers, pooling=pooling)
        assert len(alone.token_ids) >= length
        states = lm.model(torch.tensor([start + alone.token_ids]), output_hidden_states=True).hidden_states
        tokens = torch.stack([states[layer + 1][0, len(start) :] for layer in layers], dim=1)
        expected = tokens[-1] if pooling == "last" else tokens.mean(0)
        for found in (alone.vector, together[sentence[0]]):
            assert (found - expected).norm() < 1e-4 * expected.norm()


def test_a_bf16_model_records_fp32(lm):
    [exact] = steering.record(lm, [SHORT], layers=[0])
    [rounded] = steering.record(LanguageModel(lm.model.bfloat16(), lm.tokenizer), [SHORT], layers=[0])
    assert rounded.vector.dtype == torch.float32
    assert torch.cosine_similarity(exact.vector, rounded.vector) > 0.99


def test_running_out_of_memory_halves_the_batch_and_loses_nothing(caplog):
    lm = tiny_lm("gpt2")
    expected = by_text(steering.record(lm, SENTENCES))
    with short_of_memory(lm, rows=10):
        found = by_text(steering.record(lm, SENTENCES))
    assert "Out of memory. Going on" in caplog.text
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)


def test_empty_and_over_long_sentences_are_skipped_with_a_warning_and_never_cut(lm, caplog):
    recorded = list(steering.record(lm, [("", "a"), ("soup " * 300, "a"), SHORT]))
    assert [(activation.id, activation.text) for activation in recorded] == [("2", SHORT[0])]
    assert caplog.text.count("Skipped") == 2


def test_an_unknown_pooling_is_refused_at_the_call(lm):
    with pytest.raises(InputError, match="last, mean"):
        steering.record(lm, [SHORT], pooling="max")
