"""Inside `apply`, any way of running the model gives what plain eager decoding with the vector gives, or is refused."""

import asyncio
import copy
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModel, DynamicCache, GenerationConfig, GenerationMixin, TextIteratorStreamer

import steering
import trainer
from steering import InputError, StyleVector
from tests.steering.model.test_hooks import IDS, hook_count, style_for
from tests.tiny import SENTENCES, tiny_lm, tiny_model

NEW = 5
LM, DRAFTER = tiny_lm(), tiny_model(num_hidden_layers=1)
LM.model.double(), DRAFTER.double()  # so that no tie is settled by rounding
STYLE = style_for(LM, (1, 3))
GREEDY = {"max_new_tokens": NEW, "do_sample": False, "eos_token_id": None, "pad_token_id": 1}


def reference(prompt, answer_only):
    """With none of stylevec's hooks, and no cache."""
    ids, first = list(prompt), len(prompt) - 1 if answer_only else 0
    for _ in range(NEW):
        hooks, is_steered = [], (torch.arange(len(ids)) >= first)[:, None]
        for layer, vector in zip(STYLE.layers, STYLE.vector, strict=True):
            block = LM.model.model.layers[layer]
            hooks.append(block.register_forward_hook(lambda _, __, out, added=is_steered * vector: out + added))
        ids.append(int(LM.model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
        for hook in hooks:
            hook.remove()
    return ids[-NEW:]


def with_options(**options):
    return lambda model, ids: model.generate(ids, **GREEDY, **options)


def from_embeddings(**options):
    return lambda model, ids: model.generate(inputs_embeds=model.get_input_embeddings()(ids), **GREEDY, **options)


def left_padded(model, ids):
    padded = torch.cat([torch.ones(1, 3, dtype=torch.long), ids], dim=1).repeat(2, 1)
    mask = torch.ones_like(padded)
    mask[0, :3] = 0
    return model.generate(padded, attention_mask=mask, **GREEDY)


def by_hand(cached):
    def decode(model, ids):
        cache = DynamicCache() if cached else None
        for _ in range(NEW):
            unread = ids[:, cache.get_seq_length() :] if cached else ids
            logits = model(unread, None, None, cache, use_cache=cached).logits
            ids = torch.cat([ids, logits[:, -1:].argmax(dim=-1)], dim=1)
        return ids

    return decode


def prefilled(model, ids):
    cache = DynamicCache()
    model(ids[:, :2], None, None, cache)
    return model.generate(ids, **GREEDY, **{CACHE: copy.deepcopy(cache)})


def in_a_thread(model, ids):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(model.generate, ids, **GREEDY).result()


CACHE = "cache" if "cache" in inspect.signature(LM.model.forward).parameters else "past_key_values"
BOUND_EARLY = LM.model.generate
WAYS = {
    "plain": with_options(),
    "no cache": with_options(use_cache=False),
    "static cache": with_options(cache_implementation="static"),
    "chunked prefill": with_options(prefill_chunk_size=2),
    "prompt lookup": with_options(prompt_lookup_num_tokens=3),
    "assistant": with_options(assistant_model=DRAFTER),
    "its own assistant": with_options(assistant_model=LM.model),
    "top 1": lambda model, ids: model.generate(ids, **GREEDY | {"do_sample": True, "top_k": 1}, num_return_sequences=2),
    "config": lambda model, ids: model.generate(ids, GenerationConfig(**GREEDY, prefill_chunk_size=3)),
    "embeddings": from_embeddings(),
    "embeddings, static cache": from_embeddings(cache_implementation="static"),
    "left padding": left_padded,
    "a loop with a cache": by_hand(cached=True),
    "prefilled": prefilled,
    "thread": in_a_thread,
    "bound before the block": lambda _, ids: BOUND_EARLY(ids, **GREEDY, prompt_lookup_num_tokens=3),
}
prompts = st.lists(st.integers(40, 43), min_size=3, max_size=8)  # few kinds of token, so that prompt lookup finds some


@pytest.fixture(scope="module")
def compiled():
    model = torch.compile(LM.model, backend="eager")
    model(IDS)
    return model


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    prompts, st.lists(st.tuples(st.sampled_from(list(WAYS)), st.integers(0, NEW)), min_size=1, max_size=3), st.data()
)
def test_any_sequence_of_calls_gives_what_plain_decoding_gives(compiled, prompt, calls, data):
    answer_only, model = data.draw(st.booleans()), data.draw(st.sampled_from([LM.model, compiled]))
    cases = []
    for way, taken in calls:  # each prompt goes on from the last, which must not be taken for one long answer
        cases.append((way, prompt, answer := reference(prompt, answer_only)))
        prompt = prompt + answer[:taken]
    hooks, plain = hook_count(LM.model), LM.model(IDS).logits
    with STYLE.apply(model, answer_only=answer_only):
        for way, prompt, answer in cases:
            if answer_only and way == "prefilled":
                with pytest.raises(InputError, match="KV cache"):
                    WAYS[way](model, torch.tensor([prompt]))
            else:
                assert WAYS[way](model, torch.tensor([prompt]))[0, -NEW:].tolist() == answer, way
    assert hook_count(LM.model) == hooks and torch.equal(LM.model(IDS).logits, plain)


@pytest.mark.parametrize("way", sorted(WAYS.keys() - {"prefilled"}))
def test_each_way_steers_only_the_answer(way):
    prompt = [40, 41, 42, 40, 41, 42, 40]
    expected = reference(prompt, answer_only=True)
    assert expected != reference(prompt, answer_only=False)
    with STYLE.apply(LM.model, answer_only=True):
        assert WAYS[way](LM.model, torch.tensor([prompt]))[0, -NEW:].tolist() == expected


def test_a_loop_without_a_cache_steers_the_whole_answer():
    expected = reference(IDS[0].tolist(), answer_only=True)
    with STYLE.apply(LM.model, answer_only=True):
        assert by_hand(cached=False)(LM.model, IDS[:1])[0, -NEW:].tolist() == expected


def test_beams_are_the_same_with_the_cache_on_or_off():
    with STYLE.apply(LM.model, answer_only=True):
        assert torch.equal(*(LM.model.generate(IDS, **GREEDY, num_beams=3, use_cache=use) for use in (True, False)))


@pytest.mark.parametrize(
    "options", [{"guidance_scale": 2.0}, {"token_healing": True}, {"cache_implementation": "paged"}]
)
def test_what_hides_the_answers_positions_is_refused(options):
    with STYLE.apply(LM.model, answer_only=True), pytest.raises(InputError, match="answer_only"):
        LM.model.generate(IDS, **GREEDY, **options)


def test_a_cache_from_before_the_block_serves_answer_only_and_is_otherwise_refused():
    cache, expected = DynamicCache(), reference(IDS[0].tolist(), answer_only=True)
    LM.model(IDS[:1, :2], None, None, cache)
    with STYLE.apply(LM.model), pytest.raises(InputError, match="KV cache"):
        LM.model.generate(IDS[:1], **GREEDY, **{CACHE: cache})
    with STYLE.apply(LM.model, answer_only=True):
        assert LM.model.generate(IDS[:1], **GREEDY, **{CACHE: cache})[0, -NEW:].tolist() == expected


def test_a_model_that_was_compiled_and_has_run_is_steered_and_then_compiled_again(lm):
    graphs = []

    def backend(graph, _):
        return lambda *inputs: graphs.append(graph) or graph(*inputs)

    with (style := style_for(lm)).apply(lm.model):
        expected = lm.model(IDS).logits
    lm.model.compile(backend=backend)
    plain = lm.model(IDS).logits
    with style.apply(lm.model):
        assert torch.equal(lm.model(IDS).logits, expected)
    graphs.clear()
    assert torch.equal(lm.model(IDS).logits, plain) and graphs


def test_two_threads_each_get_their_own_vector_and_a_third_gets_none(lm, caplog):
    @contextmanager
    def steered(seed):
        with style_for(lm, seed=seed).apply(lm.model) if seed else torch.no_grad():
            yield

    def stream():
        streamer = TextIteratorStreamer(lm.tokenizer, skip_prompt=True)
        (thread := threading.Thread(target=lambda: lm.model.generate(IDS[:1], **GREEDY, streamer=streamer))).start()
        thread.join()
        return "".join(streamer)

    def answer(seed, barrier):
        with steered(seed):
            barrier.wait()
            text = stream()
            barrier.wait()
        return text

    alone, barrier = [answer(seed, threading.Barrier(1)) for seed in range(3)], threading.Barrier(3, timeout=60)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(answer, range(3), [barrier] * 3)) == alone
    assert len(set(alone)) == 3 and "ran the model unsteered" in caplog.text


def test_older_pools_and_tasks_are_steered_and_nothing_stays_replaced(lm):
    def logits():
        return lm.model(IDS).logits

    originals = threading.Thread.start, ThreadPoolExecutor.submit, GenerationMixin.generate
    with ThreadPoolExecutor(1) as pool:
        plain = pool.submit(logits).result()
        with style_for(lm).apply(lm.model):
            assert torch.equal(pool.submit(logits).result(), logits()) and not torch.equal(logits(), plain)
            assert torch.equal(asyncio.run(asyncio.to_thread(logits)), logits())
        assert torch.equal(pool.submit(logits).result(), plain)
    assert (threading.Thread.start, ThreadPoolExecutor.submit, GenerationMixin.generate) == originals


def test_an_answer_under_way_stays_steered_when_its_block_ends():
    begun, ended, answers = threading.Event(), threading.Event(), []

    def wait(_, scores):
        begun.set(), ended.wait(60)
        return scores

    with STYLE.apply(LM.model):
        work = lambda: answers.append(LM.model.generate(IDS[:1], **GREEDY, logits_processor=[wait]))  # noqa: E731
        (thread := threading.Thread(target=work)).start()
        begun.wait(60)
    ended.set(), thread.join()
    assert answers[0][0, -NEW:].tolist() == reference(IDS[0].tolist(), answer_only=False)


def test_hidden_states_show_the_vector_though_they_were_asked_for_before(lm):
    before = lm.model(IDS, output_hidden_states=True).hidden_states[3]
    with (style := style_for(lm)).apply(lm.model):
        moved = lm.model(IDS, output_hidden_states=True).hidden_states[3] - before
    torch.testing.assert_close(moved, style.vector.expand_as(moved), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("layers", "form"),
    [(2, lambda v: v[0]), ([2], lambda v: v.double().numpy()), (np.array([2]), list), ((-4,), lambda v: v.tolist())],
)
def test_a_vector_made_by_hand_works(lm, layers, form):
    style = style_for(lm)
    with style.apply(lm.model):
        expected = lm.model(IDS).logits
    with StyleVector(label="x", method="y", model="", layers=layers, vector=form(style.vector)).apply(lm):
        assert torch.equal(lm.model(IDS).logits, expected)


@pytest.mark.parametrize(
    ("changes", "strength", "cause"),
    [
        ({"layers": (1, 2)}, 1, "a row for each"),
        ({"layers": (2, 2), "vector": torch.ones(2, 128)}, 1, "distinct layers"),
        ({"layers": (1.5,)}, 1, "whole numbers"),
        ({"layers": (-7,)}, 1, "does not fit"),
        ({"vector": torch.full((1, 128), torch.nan)}, 1, "NaN"),
        ({}, float("inf"), "not a finite number"),
        ({}, "2", "not a finite number"),
        ({}, 1e6, "overflows float16"),
    ],
)
def test_a_vector_or_strength_that_cannot_steer_is_refused(lm, changes, strength, cause):
    with pytest.raises(InputError, match=cause):
        replace(style_for(lm), **changes).apply(lm.model.half(), strength)


def test_what_is_no_causal_language_model_is_refused(lm):
    bert = AutoModel.from_config(AutoConfig.for_model("bert", hidden_size=128, num_attention_heads=2, vocab_size=9))
    for model, cause in [(bert, "encoder-only"), (torch.nn.Linear(2, 2), "no transformers model"), ("gpt2", "A str")]:
        with pytest.raises(InputError, match=cause):
            style_for(lm).apply(model)
    for own, cause in [
        (steering.LanguageModel(lm.model.model, lm.tokenizer), "no language-model head"),
        (lm.model, "goes"),
    ]:
        with pytest.raises(InputError, match=cause):
            steering.generate(own, "hi")
        with pytest.raises(InputError, match=cause):
            trainer.train(own, SENTENCES)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_training_works_under_inference_mode(kind):
    lm = tiny_lm(kind)
    [expected] = trainer.train(lm, SENTENCES[:1], max_steps=3)
    with torch.inference_mode():
        [found] = trainer.train(lm, SENTENCES[:1], max_steps=3)
        with pytest.raises(InputError, match="inference_mode"):
            trainer.train(tiny_lm(kind), SENTENCES[:1])
    torch.testing.assert_close(found.vector, expected.vector)
