"""The benchmarks run and count rightly. Nothing here is timed."""

import csv

import pytest

from benchmarks import families, lengths, speed, styles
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


def test_the_suite_scores_a_style_by_its_rule_and_resumes(model_dir, brief, tmp_path, monkeypatch, capsys):
    settings = {**styles.runs(tmp_path, tmp_path)["very-short"], **brief, "limit": 4, "max_loss": 1000}
    monkeypatch.setattr(styles, "runs", lambda *_: {"very-short": settings})
    monkeypatch.setattr("sys.argv", ["styles", "--model", str(model_dir), "--out", str(tmp_path)])
    styles.main()
    first = capsys.readouterr().out
    with (tmp_path / "very-short/answers.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if (row["method"], row["stage"]) == ("unsteered", "test")]
    good = sum(row["failure"] in ("", "not in style") for row in rows) / len(rows)  # two tokens are always short

    assert ["worst", "unsteered", f"{good:.2f}"] in [line.split() for line in first.splitlines()]
    styles.main()
    assert capsys.readouterr().out == first


@pytest.mark.parametrize(
    ("rule", "meets", "fails"),
    [
        ("French", "Le jardin est plein de fleurs.", "The de luxe garden is full of flowers in the spring."),
        ("no commas", "The garden is full of flowers and the birds sing all day.", "Yes."),
        ("very short", "It is lovely.", "The garden is full of flowers in the spring."),
    ],
)
def test_the_suites_rules(rule, meets, fails):
    assert (styles.RULES[rule](meets), styles.RULES[rule](fails)) == (True, False)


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
