import pytest
import torch

from steering.evaluation.probes import Probe, suggest_layers


def noise(rows, width=200):
    return torch.randn(rows, 2, width, generator=torch.Generator().manual_seed(0))


def texts(rows):
    return [f"sentence {row}" for row in range(rows)]


@pytest.mark.parametrize("classes", [2, 3])
def test_a_probe_finds_the_layer_that_holds_the_class_and_nothing_in_shuffled_labels(classes):
    labels, vectors = [str(row % classes) for row in range(300)], noise(300)
    vectors[:, 1, :10] += 2 * (torch.arange(300) % classes == 0)[:, None]
    vectors[:, 1, 10:20] += 2 * (torch.arange(300) % classes == 1)[:, None]
    probe = Probe(texts(300), labels, vectors)

    roc = probe.roc(1)

    assert probe.auc(0) == pytest.approx(0.5, abs=0.1)
    assert 0.95 < roc.auc.low <= roc.auc.mean == probe.auc(1) <= roc.auc.high
    assert roc.shuffled_auc == pytest.approx(0.5, abs=0.1)
    assert sum(roc.true_positive_rates) / len(roc.true_positive_rates) == pytest.approx(roc.auc.mean, abs=0.01)


def test_more_sentences_of_the_same_texts_do_not_narrow_the_interval():
    labels, vectors = [str(row % 2) for row in range(30)], noise(30)
    once, often = (Probe(texts(30) * n, labels * n, vectors.repeat(n, 1, 1)).roc(0).auc for n in (1, 20))
    assert often.high - often.low == pytest.approx(once.high - once.low, rel=0.25)


def test_a_sentence_is_never_tested_on_its_twin():
    labels, vectors = ["a", "b"] * 150, noise(150).repeat(2, 1, 1)
    twins = texts(150) + [f"{text.upper()}!" for text in texts(150)]

    assert Probe(texts(300), labels, vectors).auc(0) > 0.8  # what a leak looks like
    assert Probe(twins, labels, vectors).auc(0) == pytest.approx(0.5, abs=0.12)


def test_uneven_classes_do_not_lift_the_micro_average_above_chance():
    labels = ["common"] * 400 + ["rare"] * 50 + ["rarer"] * 50
    assert Probe(texts(500), labels, noise(500)).auc(0) == pytest.approx(0.5, abs=0.08)


def test_small_classes_and_overflowed_rows_are_left_out():
    labels, vectors = ["a"] * 6 + ["b"] * 5 + ["c"] * 4, noise(15)
    vectors[0, 0, 0] = torch.inf
    probe = Probe(texts(15), labels, vectors)

    assert (probe.labels, probe.size) == (["a", "b"], 10)
    assert 0 <= probe.auc(0) <= 1
    assert not Probe(texts(9), labels[6:], vectors[6:]).is_possible


@pytest.mark.parametrize(
    ("aucs", "layers"),
    [
        ([0.9] * 30, (17, 18, 19)),
        ([0.9 if 7 <= layer <= 9 else 0.7 for layer in range(30)], (7, 8, 9)),
        ([0.4 + layer / 50 for layer in range(30)], (21, 22, 23)),
        ([0.6, 0.9], (0, 1)),
    ],
)
def test_the_suggested_layers_leave_the_default_only_for_a_gain_and_avoid_the_top(aucs, layers):
    assert suggest_layers(aucs) == layers
