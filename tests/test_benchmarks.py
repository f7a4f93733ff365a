"""The speed benchmark runs and counts rightly. Nothing here is timed."""

from benchmarks import speed
from benchmarks.random_model import random_sentences
from trainer.plan import make_plan


def test_the_speed_benchmark_prints_all_three_ways(model_dir, corpus_csv, monkeypatch, capsys):
    flags = ["--model", str(model_dir), "--limit", "20", "--plain", "2", "--tenth"]
    monkeypatch.setattr("sys.argv", ["speed", str(corpus_csv), *flags])
    speed.main()
    lines = {line.split("  ")[0]: line.split() for line in capsys.readouterr().out.splitlines()}
    assert {"paper", "plain loop", "stylevec, a tenth"} <= lines.keys()
    assert lines["stylevec"][1:3] == ["20", "20"]


def test_useful_arithmetic_is_the_products_of_real_tokens(lm):
    plan = make_plan(lm, recipe="paper", layers=[1, 2])  # one start token, so positions equal tokens
    block, head = 128 * (128 + 64 + 64 + 128) + 3 * 128 * 128, 128 * 384
    assert speed._needed_operations(lm, plan, [(5, 3)]) == 2 * 5 * (2 * block + 7 * 4 * block + 4 * head)


def test_random_sentences_are_as_long_as_short_reviews():
    assert {len(text.split()) for text, _ in random_sentences(200)} == set(range(4, 15))
