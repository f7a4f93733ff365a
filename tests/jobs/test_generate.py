import json
from dataclasses import replace

import pytest

import steering
from steering import StyleVector
from steering.passes.packed.decoder import RunningBatch
from tests.tiny import save, tiny_lm


@pytest.fixture
def files(small_run):
    return small_run / "styles/activation/positive.safetensors", small_run / "styles/trained/negative.safetensors"


@pytest.fixture
def answer(stylevec):
    return lambda *flags: stylevec("generate", "hi", "--max-new-tokens", 8, "--device", "cpu", *flags).out


@pytest.fixture
def expected(model_dir):
    lm = steering.load(model_dir, device="cpu")

    def generate(style, prompt="hi", answer_only=False, **options):
        with style.apply(lm.model, answer_only=answer_only):
            return steering.generate(lm, prompt, max_new_tokens=8, **options) + "\n"

    return generate


def test_the_file_names_its_model_and_only_the_answer_is_printed(answer, expected, files, model_dir):
    style = StyleVector.load(files[0])
    steered = answer("--vector", files[0], "--strength", -4)
    assert steered == answer("--strength", -4, "--vector", files[0]) == expected(-4 * style)
    assert (
        answer("--model", model_dir) == answer("--vector", files[0], "--strength", 0) == expected(0 * style) != steered
    )


def test_several_vectors_add_up_each_at_its_own_or_its_recommended_strength(answer, expected, files):
    first, second = map(StyleVector.load, files)
    replace(first, recommended_strength=3.0).save(files[0])
    both = answer("--vector", files[0], "--vector", files[1], "--strength", 5)
    assert both == expected(3 * first + 5 * second) != expected(first + 5 * second)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["--answer-only"], {"answer_only": True}),
        (["--system", "be brief"], {"system": "be brief"}),
        (["--prompt-template", "alpaca"], {"template": "alpaca"}),
    ],
)
def test_flags_reach_the_generation(answer, expected, files, flags, options):
    style = 4 * StyleVector.load(files[1])
    assert answer("--vector", files[1], "--strength", 4, *flags) == expected(style, **options) != expected(style)


def test_sampling_repeats_with_a_seed_and_is_greedy_at_its_limits(answer, model_dir):
    def sampled(*flags):
        return answer("--model", model_dir, *flags)

    assert sampled("--temperature", 2, "--seed", 1) == sampled("--temperature", 2, "--seed", 1)
    assert sampled("--temperature", 2, "--seed", 1) != sampled("--temperature", 2, "--seed", 2)
    assert sampled() == sampled("--temperature", 0) == sampled("--top-k", 1) == sampled("--top-p", 1e-6)


def test_the_answer_is_streamed(stylevec, model_dir, monkeypatch):
    pieces = []
    monkeypatch.setattr("sys.stdout.write", pieces.append)
    stylevec("generate", "hi", "--model", model_dir, "--max-new-tokens", 60)
    assert sum(bool(piece.strip()) for piece in pieces) > 3


def test_prompts_that_were_printed_before_memory_ran_out_are_not_answered_again(stylevec, files, tmp_path, monkeypatch):
    (tmp_path / "prompts.txt").write_text("\n".join(f"say {count}" for count in range(8)))
    words = ["generate", "--prompts", tmp_path / "prompts.txt", "--vector", files[0], "--max-new-tokens", 2]
    unbroken = stylevec(*words).out
    join, joined = RunningBatch.join, []

    def failing_once(batch, rows):
        joined.append(len(rows))
        if joined == [5, 3]:
            raise MemoryError
        join(batch, rows)

    monkeypatch.setattr("steering.decoding.CPU_ROWS", 5)
    monkeypatch.setattr("steering.passes.decoder.Decoder._agrees", lambda *_: True)  # which would join rows too
    monkeypatch.setattr(RunningBatch, "join", failing_once)
    assert stylevec(*words).out == unbroken
    assert sum(joined) == 5 + 3 + 3


@pytest.mark.parametrize("rows_at_a_time", [4, 64])
def test_a_file_of_prompts_gives_json_lines(rows_at_a_time, stylevec, expected, files, tmp_path, monkeypatch):
    monkeypatch.setattr("steering.decoding.CPU_ROWS", rows_at_a_time)
    prompts = [f"say {'it ' * count}now" for count in range(18)]
    (tmp_path / "prompts.txt").write_text("\r\n\r\n".join(prompts), encoding="utf-8-sig")
    flags = ("--vector", files[0], "--max-new-tokens", 8, "--device", "cpu")
    lines = stylevec("generate", "--prompts", tmp_path / "prompts.txt", *flags).out.splitlines()
    style = StyleVector.load(files[0])
    assert [json.loads(line) for line in lines] == [{"prompt": p, "answer": expected(style, p)[:-1]} for p in prompts]


def test_a_vector_of_another_width_is_refused_naming_both(stylevec, files, model_dir, tmp_path):
    narrow = save(tiny_lm(hidden_size=64), tmp_path / "narrow")
    message = stylevec("generate", "hi", "--vector", files[0], "--model", narrow, status=2).err
    assert f"{model_dir} (width 128" in message and f"{narrow} (width 64" in message


@pytest.mark.parametrize(
    ("words", "cause"),
    [([], "either a PROMPT"), (["hi", "--strength", 2], "belongs to no vector"), (["hi", "--vector", "no"], "no file")],
)
def test_bad_input_is_refused(stylevec, words, cause):
    assert cause in stylevec("generate", *words, status=2).err
