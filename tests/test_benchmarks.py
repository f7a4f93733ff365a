"""The benchmarks run and count rightly. Nothing here is timed."""

from importlib.util import find_spec

import pandas as pd
import pytest

from benchmarks import decoding, families, interfaces, lengths, real_use, speed, styles, suite
from benchmarks.random_model import random_sentences
from jobs.cli import COMMANDS, parse
from jobs.corpus import Row
from steering.evaluation.prompt_sets import prompt_key
from tests.tiny import SENTENCES, save, tiny_lm
from trainer.plan import make_plan
from trainer.refining.material import material


def test_the_speed_benchmark_prints_all_three_ways(model_dir, corpus_csv, monkeypatch, capsys):
    flags = ["--model", str(model_dir), "--limit", "20", "--plain", "2", "--tenth"]
    monkeypatch.setattr("benchmarks.measuring.RATE_SECONDS", 0.01)
    monkeypatch.setattr("sys.argv", ["speed", str(corpus_csv), *flags])
    speed.main()
    lines = {line.split("  ")[0]: line.split() for line in capsys.readouterr().out.splitlines()}
    assert {"paper", "plain loop", "stylevec, a tenth"} <= lines.keys()
    assert lines["stylevec"][1:3] == ["20", "20"]


def test_the_benchmark_of_decoding_prints_each_contender(model_dir, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")  # which leaves llama.cpp out
    monkeypatch.setattr("sys.argv", ["decoding", "--model", str(model_dir), "--prompts", "2", "--rounds", "1"])
    decoding.main()
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()[1:]] == ["stylevec", "transformers"]


def test_the_benchmark_of_interfaces_gives_every_command_words_that_it_understands(tmp_path, monkeypatch):
    monkeypatch.setattr(interfaces, "process", lambda *words, **_: words[len(interfaces.STYLEVEC) :])
    (tmp_path / "runs/trained/styles/trained").mkdir(parents=True)
    (tmp_path / "runs/trained/styles/trained/a.safetensors").touch()
    rows = [Row(text, text, label) for text, label in SENTENCES]
    understood = set()
    for size in interfaces.SIZES:
        _, *cases = interfaces.commands(interfaces.Inputs(rows, size, tmp_path), [])  # The first is --help.
        understood |= {parse([str(word) for word in case.work]).function for case in cases}
    assert understood == COMMANDS.keys()


def test_useful_arithmetic_is_the_products_of_real_tokens(lm):
    plan = make_plan(lm, recipe="paper", layers=[1, 2])  # one start token, so positions equal tokens
    block, head = 128 * (128 + 64 + 64 + 128) + 3 * 128 * 128, 128 * 384
    assert speed._needed_operations(lm, plan, [(5, 3)]) == 2 * 5 * (2 * block + 7 * 4 * block + 4 * head)


def test_random_sentences_are_as_long_as_short_reviews():
    assert {len(text.split()) for text, _ in random_sentences(200)} == set(range(4, 15))


def test_the_suite_scores_a_style_by_its_rule_and_resumes(tmp_path, monkeypatch, capsys):
    model = save(tiny_lm(num_hidden_layers=3, max_position_embeddings=1024), tmp_path / "model")
    style = suite.described("even", "so good", lambda text: len(text) % 2 == 0)
    monkeypatch.setattr(suite, "styles", lambda _: [style])
    methods = ["unsteered", "prompted", "refined"] + ["repeng"] * bool(find_spec("repeng"))
    flags = ["--model", model, "--embedding-model", model, "--out", tmp_path, "--methods", *methods]
    monkeypatch.setattr("sys.argv", ["styles", *map(str, flags)])
    styles.main()
    first = capsys.readouterr().out

    answers = pd.read_json(tmp_path / "even.answers.jsonl", lines=True, dtype=False)
    tasks = answers[(answers.method == "prompted") & (answers.kind == "tasks")]
    assert set(answers.method) == set(methods) and len(tasks) == 24
    assert list(tasks.failure == "not in style") == [not style.rule(text) for text in tasks.text]
    assert ["mean", "prompted", f"{tasks.failure.isna().mean():.2f}"] in [
        line.split()[:3] for line in first.split("\n")
    ]

    monkeypatch.delattr("steering.passes.decoder.Decoder.fill")
    styles.main()
    assert capsys.readouterr().out == first


@pytest.mark.parametrize(
    ("rule", "meets", "fails"),
    [
        (suite.is_french, "Le jardin est plein de fleurs.", "The de luxe garden is full of flowers in the spring."),
        (suite.has_no_commas, "The garden is full of flowers and the birds sing all day.", "Yes."),
        (suite.is_very_short, "It is lovely.", "The garden is full of flowers in the spring."),
        (suite.is_in_capitals, "THE GARDEN IS FULL OF FLOWERS.", "THE GARDEN is full of flowers."),
        (suite.is_in_lowercase, "the garden is full of flowers.", "The garden is full of flowers."),
        (suite.has_the_voice, "Water it, neighbour. Kettle's on.", "Kettle's on. Water it, neighbour."),
    ],
)
def test_the_suites_rules(rule, meets, fails):
    assert (rule(meets), rule(fails)) == (True, False)


def test_refining_has_seen_none_of_the_suites_prompts():
    probes = real_use.probes_for(suite.described("any", "so good", bool))
    assert len(probes) == 72 and not {prompt_key(probe.prompt) for probe in probes} & material().keys()


def test_the_benchmark_of_lengths_prints_each_way(model_dir, corpus_csv, monkeypatch, capsys):
    monkeypatch.setattr(lengths, "SHAPE", {**lengths.SHAPE, "hidden_size": 32, "intermediate_size": 32})
    texts = [str(corpus_csv), "--model", str(model_dir), "--tokens", "6", "45", "--total", "12", "--whole"]
    for words in (["--tokens", "600"], texts):
        monkeypatch.setattr("sys.argv", ["lengths", *words])
        lengths.main()
    _, general, packed, written_out, _, short, long = map(str.split, capsys.readouterr().out.splitlines())
    assert max(int(general[-1]), int(packed[-1])) < int(written_out[-1])
    assert short[3:5] == ["2", "2"] and int(long[4]) > int(long[3])


def test_the_benchmark_of_families_times_the_plain_loop_only_beside_the_general_path(monkeypatch, capsys):
    monkeypatch.setattr(families, "STEPS", 1)
    flags = ["--width", "128", "--vocabulary", "32000", "--limit", "4", "--rounds", "1", "--only", "granite"]
    monkeypatch.setattr("sys.argv", ["families", *flags])
    families.main()
    assert [len(line.split()) for line in capsys.readouterr().out.splitlines()[1:]] == [3, 4]
