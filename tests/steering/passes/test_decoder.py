import pytest
import torch

from steering.model.continuation import continue_rows
from steering.model.hooks import adding
from steering.model.prompts import prompt_ids
from steering.passes.answers import Answers
from steering.passes.batching import BATCH_TOKENS, LONG_PROMPT
from steering.passes.decoder import Decoder, PlainDecoder, SingleRowDecoder
from steering.passes.packed import kv_cache
from steering.passes.packed.decoder import PackedDecoder
from steering.passes.packed.kv_cache import PAGE
from tests.tiny import VARIANTS, roughened, tiny_lm

PROMPTS = ["the soup was", "our room was so good and my coat was a mess", "the band", "the soup was", "a day out was"]
LAYERS = [2, 3]
PATHS = [PackedDecoder, PlainDecoder, SingleRowDecoder]
MODELS = {
    **{name: (*variant, "packed") for name, variant in VARIANTS.items()},
    "gpt2": ("gpt2", {}, "plain"),
    "gpt_neox": ("gpt_neox", {}, "plain"),
    "mamba": ("mamba", {"state_size": 4}, "plain"),
    "sliding, not packed": ("mistral", {"sliding_window": 6, "hidden_act": "gelu"}, "plain"),
}


def rows_for(lm, template=None):
    vectors = 3 * torch.randn(3, len(LAYERS), lm.width, generator=torch.Generator().manual_seed(1))
    return [prompt_ids(lm, prompt, template) for prompt in PROMPTS], vectors[[0, 1, 0, 2, 1]]


def one_at_a_time(lm, prompts, vectors, answer_only=False):
    answers = []
    for prompt, vector in zip(prompts, vectors, strict=True):
        with adding(lm.model, LAYERS, vector, answer_only=answer_only):
            answers += continue_rows(lm, [prompt], 12)
    return answers


@pytest.mark.parametrize("kind", MODELS)
def test_a_shared_batch_gives_the_answers_of_each_row_alone(kind, monkeypatch):
    monkeypatch.setitem(BATCH_TOKENS, "cpu", 20)  # so that the prompts are read in several passes
    kind, changes, path = MODELS[kind]
    lm = roughened(tiny_lm(kind, **changes))
    prompts, vectors = rows_for(lm)
    lm.model.generation_config.eos_token_id = [1, one_at_a_time(lm, prompts, vectors)[0][-1]]  # so that rows end early
    expected = one_at_a_time(lm, prompts, vectors)

    decoder = Decoder(lm)

    assert decoder.path.name == path
    assert len(set(map(len, expected))) > 1
    assert decoder.answers(prompts, LAYERS, vectors, 12) == expected


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_prompts_with_nothing_in_common_are_answered_too(kind):
    lm = tiny_lm(kind)
    prompts, vectors = rows_for(lm, template="none")
    assert Decoder(lm).answers(prompts, LAYERS, vectors, 12) == one_at_a_time(lm, prompts, vectors)


@pytest.mark.parametrize("template", [None, "none"])
@pytest.mark.parametrize("path", PATHS)
def test_every_path_can_steer_only_the_answer(lm, path, template):
    prompts, vectors = rows_for(lm, template)
    prompts[2] = prompts[1][: len(prompts[1]) - 3]  # its steered last token is an unsteered one of the longer row
    decoder = Decoder(lm)
    decoder.path = path(lm)

    answers = decoder.answers(prompts, LAYERS, vectors, 12, answer_only=True)

    assert answers == one_at_a_time(lm, prompts, vectors, answer_only=True) != one_at_a_time(lm, prompts, vectors)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_row_stops_once_it_has_said_enough(kind):
    lm = tiny_lm(kind)
    prompts, vectors = rows_for(lm)
    answers = Decoder(lm).answers(prompts, LAYERS, vectors, 12, should_stop=lambda row, tokens: len(tokens) > row)
    assert answers == [whole[: row + 1] for row, whole in enumerate(one_at_a_time(lm, prompts, vectors))]


@pytest.mark.parametrize("answer_only", [False, True])
@pytest.mark.parametrize("path", [PackedDecoder, PlainDecoder])
def test_given_answers_get_the_losses_that_decoding_them_token_by_token_gives(lm, path, answer_only):
    (prompts, vectors), answers = rows_for(lm), [[5], [9, 1, 31, 7], [300, 12], [1], [8, 8, 8]]  # 1 ends a text
    decoder, expected = Decoder(lm), []
    decoder.path = path(lm)
    for prompt, vector, answer in zip(prompts, vectors, answers, strict=True):
        with adding(lm.model, LAYERS, vector, answer_only=answer_only), torch.no_grad():
            outputs = [lm.model(torch.tensor([prompt]))]
            outputs += [lm.model(torch.tensor([[t]]), past_key_values=outputs[0].past_key_values) for t in answer[:-1]]
        logits = torch.stack([output.logits[0, -1] for output in outputs])
        expected.append(-logits.log_softmax(dim=1)[range(len(answer)), answer].sum().item())

    found = decoder.losses(prompts, answers, LAYERS, vectors, answer_only=answer_only)

    assert [own.sum().item() for own in found] == pytest.approx(expected, rel=1e-3)


def test_rows_share_the_lower_blocks_until_their_tokens_differ_and_those_blocks_serve_the_scores_too(lm):
    prompts, read = [prompt_ids(lm, "the soup was")] * 6, []
    vectors = torch.tensor([0, 0.01, 0.3, 1, 3, 3.01])[:, None, None] * rows_for(lm)[1][0]
    decoder, answers = Decoder(lm), Answers(6, (), 12, keep_states=True)
    with lm.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(len(ids[0]))):
        decoder.fill(prompts, LAYERS, vectors, answers)
        reused = decoder.losses(prompts, answers.tokens, LAYERS, vectors, states=answers.states)

    assert [own[: [*own, 1].index(1)] for own in answers.tokens] == one_at_a_time(lm, prompts, vectors)
    assert read == [len(prompts[0]), *(len({tuple(own[:n]) for own in answers.tokens}) for n in range(1, 12))]
    assert read[1] < read[-1] < 6
    torch.testing.assert_close(reused, decoder.losses(prompts, answers.tokens, LAYERS, vectors), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_given_answers_are_scored_in_one_pass(kind):
    lm, passes = tiny_lm(kind), []
    (prompts, vectors), decoder, embedding = rows_for(lm), Decoder(lm), lm.model.get_input_embeddings()
    with embedding.register_forward_hook(lambda *_: passes.append(1)):
        decoder.losses(prompts, [[5, 6, 7, 8]] * len(prompts), LAYERS, vectors)
    assert len(passes) == 1


def test_a_model_that_reads_its_padding_answers_a_row_at_a_time(caplog):
    lm = tiny_lm("rwkv", attention_hidden_size=128, rescale_every=0)
    prompts, vectors = rows_for(lm)

    decoder = Decoder(lm)

    assert decoder.path.name == "single-row"
    assert "the plain path disagrees" in caplog.text
    assert decoder.answers(prompts, LAYERS, vectors, 12) == one_at_a_time(lm, prompts, vectors)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", MODELS)
def test_half_precision_keeps_its_fast_path_even_where_two_tokens_nearly_tie(kind, dtype):
    kind, changes, path = MODELS[kind]
    lm = tiny_lm(kind, **{**changes, "initializer_range": 0.05})
    with torch.no_grad():
        twins = lm.model.get_output_embeddings().weight.view(2, -1, lm.width)
        twins[1] = twins[0] * (1 + 0.003 * torch.randn_like(twins[0]))
    lm.model.to(dtype)
    assert Decoder(lm).path.name == path


def test_answers_that_outgrow_a_short_rope_are_the_models_own():
    kind, changes = VARIANTS["phi3, longrope"]
    lm = tiny_lm(kind, **{**changes, "original_max_position_embeddings": 20})
    prompts, vectors = rows_for(lm)
    assert Decoder(lm).answers(prompts[:1], LAYERS, vectors[:1], 12) == one_at_a_time(lm, prompts[:1], vectors[:1])


def logits_of(path, prompts, vectors, answer_only, **options):
    answers = Answers(len(prompts), (), 9, lambda row, tokens: len(tokens) > row % 7, keep_logits=True, **options)
    with torch.inference_mode():
        path.answer(prompts, LAYERS, vectors, answers, answer_only)
    return torch.stack([step for row in answers.logits for step in row])


@pytest.mark.parametrize("cache", [kv_cache.CpuKVCache, kv_cache.KVCache])
@pytest.mark.parametrize("steering", ["one vector", "several vectors", "answer only"])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "mistral"])
def test_rows_that_join_after_a_long_shared_prefix_get_the_plain_models_logits(kind, steering, cache, monkeypatch):
    monkeypatch.setattr(kv_cache, "CpuKVCache", cache)  # so that a GPU's cache runs here too
    kind, changes = VARIANTS[kind]
    lm = tiny_lm(kind, **changes)
    prompts, vectors = rows_for(lm)
    prompts = [[*range(3, LONG_PROMPT + 9), *prompt] for prompt in prompts * 2]
    vectors = 0.1 * vectors[[0] * 10 if steering == "one vector" else [0, 1, 2, 3, 4, 0, 0, 1, 4, 3]]
    answer_only = steering == "answer only"

    found = logits_of(PackedDecoder(lm), prompts, vectors, answer_only, rows_at_a_time=3)

    expected = logits_of(SingleRowDecoder(lm), prompts, vectors, answer_only)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_a_row_takes_the_slot_of_one_that_has_ended_and_the_prefix_is_read_once(lm):
    prefix = list(range(3, LONG_PROMPT + 9))
    prompts = [[*prefix, 100 + row] for row in range(4)]
    lengths = [8, 2, 2, 2]
    read, ended = [], []
    answers = Answers(
        4,
        (),
        8,
        lambda row, tokens: len(tokens) == lengths[row],
        rows_at_a_time=2,
        on_end=lambda row, _: ended.append(row),
    )
    decoder = Decoder(lm)
    with lm.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(len(ids[0]))):
        decoder.fill(prompts, LAYERS, torch.zeros(4, 2, lm.width), answers)

    assert ended == [1, 2, 3, 0]
    assert read == [len(prefix), 2, 2, 1, 2, 1, 2, 1, 1, 1, 1]


def test_a_row_that_overflowed_leaves_nothing_to_the_next_in_its_slot(lm):
    prompts, vectors = rows_for(lm)
    prompts = [prompts[1], prompts[1], prompts[2]]
    vectors = vectors[[0, 1, 2]]
    vectors[0] = torch.inf
    answers = Answers(3, (), 12, lambda row, tokens: row == 0 and len(tokens) == 4, rows_at_a_time=2)

    Decoder(lm).fill(prompts, LAYERS, vectors, answers)

    alone = Answers(1, (), 12)
    Decoder(lm).fill(prompts[2:], LAYERS, vectors[2:], alone)
    assert answers.tokens[2] == alone.tokens[0]


def test_answers_that_pass_a_page_of_the_cache_are_the_plain_models(lm):
    prompts = [list(range(3, 3 + length)) for length in (5, PAGE - 2, PAGE + 9)]
    vectors = 0.1 * torch.randn(3, 1, lm.width, generator=torch.Generator().manual_seed(0))
    logits = []
    for path in (PackedDecoder(lm), PlainDecoder(lm)):
        answers = Answers(3, (), PAGE + 3, keep_logits=True)
        with torch.inference_mode():
            path.answer(prompts, [2], vectors, answers, False)
        logits.append(torch.stack([step for row in answers.logits for step in row]))
    torch.testing.assert_close(*logits, atol=1e-3, rtol=1e-3)
