import json

from tests.jobs.compare.conftest import read_json
from tests.tiny import SENTENCES, write_csv


def test_run_with_activations_alone_trains_nothing_and_compares_three_classes(tmp_path, model_dir, quick, stylevec):
    data = write_csv(tmp_path / "data.csv", [*SENTENCES, *((f"it is {n} o'clock", "plain") for n in range(12))])
    run = tmp_path / "run"

    stylevec("run", data, "--out", run, "--model", model_dir, "--methods", "activation", "--strengths", 1, *quick)

    comparison = read_json(run)
    assert json.loads((run / "run.json").read_text())["max_loss"] is None
    assert {row["method"] for row in comparison["best"]} == {"activation", "contrast"}
    assert [verdict["label"] for verdict in comparison["verdicts"]] == ["negative", "plain", "positive"]
    assert len(comparison["geometry"]["between_classes"]) == 2 * 3
    assert {path.stem for path in run.glob("figures/*")} == {"good", "strength", "fluency", "roc", "layers"}


def test_of_two_shards_the_last_to_end_compares(tmp_path, corpus_csv, model_dir, quick, stylevec):
    run = tmp_path / "run"
    command = ["run", corpus_csv, "--out", run, "--model", model_dir, "--methods", "trained", "--limit", 6, *quick]

    stylevec(*command, "--strengths", 1, "--shard", "0/2")
    assert not (run / "compare.json").exists()
    outcome = stylevec(*command, "--strengths", 1, "--shard", "1/2")

    assert "`stylevec activations` adds them" in outcome.err
    assert read_json(run)["probe"] == []
    assert "too few sentences for a probe" in (run / "report.html").read_text()


def test_run_refuses_a_bad_comparison_before_it_trains(tmp_path, corpus_csv, model_dir, quick, stylevec):
    command = ["run", corpus_csv, "--out", tmp_path / "run", "--model", model_dir, *quick]

    assert "--methods" in stylevec(*command, "--methods", "activation", "--max-loss", 3, status=2).err
    assert "no class" in stylevec(*command, "--contrast", "joy=glad", status=2).err
    assert not (tmp_path / "run" / "sentences").exists()


def test_layers_gives_an_auc_and_an_effect_for_each_layer_and_a_flag_to_use(corpus_csv, model_dir, stylevec, tmp_path):
    said = stylevec("layers", corpus_csv, "--model", model_dir, "--plot", tmp_path / "layers.svg").out
    *rows, _, largest, advice = said.splitlines()[1:]

    effects = [float(row.replace("#", "").split()[2]) for row in rows]
    assert f"layer {effects.index(max(effects))}." in largest and "<svg" in (tmp_path / "layers.svg").read_text()
    aucs = {int(row.split()[0]): float(row.split()[1]) for row in rows}
    assert list(aucs) == list(range(6))
    assert all(aucs[int(layer)] > 0.7 for layer in advice.removeprefix("Suggested: --layers ").split(","))


def test_layers_says_when_there_are_too_few_sentences(corpus_csv, model_dir, stylevec):
    assert "Too few" in stylevec("layers", corpus_csv, "--model", model_dir, "--limit", 6, status=2).err
