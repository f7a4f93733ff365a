"""Parquet, saved data sets, and hf: names, which `datasets` finds in a local folder before it asks the hub."""

import datasets
import pyarrow as pa
import pytest

from tests.jobs.corpus.files import pairs, parquet, read, refusal, write

MOOD = datasets.ClassLabel(names=["sad", "glad"])
CARD = """---
configs:
- config_name: english
  data_files: [{split: train, path: train.parquet}, {split: test, path: test.parquet}]
- config_name: german
  data_files: german.parquet
---
"""


@pytest.fixture(autouse=True)
def offline_with_an_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def data_set(texts, labels, feature=MOOD):
    features = datasets.Features({"sentence": datasets.Value("string"), "label": feature})
    return datasets.Dataset.from_dict({"sentence": texts, "label": labels}, features)


def test_parquet_cells_of_any_type_become_text():
    columns = {"text": pa.array([b"null", b"NA", None]), "label": pa.array([1.0, 0.5, 1.0]).dictionary_encode()}
    assert pairs(parquet(columns)) == [("null", "1"), ("NA", "0.5")]


def test_class_label_numbers_become_their_names_and_minus_one_is_no_label():
    data_set(["alas", "hooray", "unknown"], [0, 1, -1]).to_parquet("a.parquet")
    corpus = read("a.parquet")
    assert [(row.text, row.label) for row in corpus.rows] == [("alas", "sad"), ("hooray", "glad")]
    assert corpus.skipped == ['1 row: no label (a.parquet, row 3: "unknown")']


def test_a_list_of_class_labels_counts_when_it_has_one():
    data_set(["alas", "mixed"], [[0], [0, 1]], datasets.List(MOOD)).save_to_disk("saved")
    assert pairs("saved") == [("alas", "sad")]
    assert "saved without splits" in refusal("saved", "--split", "test")


def test_a_saved_data_set_gives_its_train_split_unless_another_is_named():
    datasets.DatasetDict(test=data_set(["hooray"], [1]), train=data_set(["alas"], [0])).save_to_disk("saved")
    assert pairs("saved") == [("alas", "sad")]
    assert pairs("saved", "--split", "test") == [("hooray", "glad")]
    assert 'one of "test", "train"' in refusal("saved", "--split", "dev")


def test_a_hub_data_set_is_read_by_subset_and_split():
    write("owner/moods/README.md", CARD)
    for name, text in {"train": "alas", "test": "oh no", "german": "ach"}.items():
        data_set([text], [0]).to_parquet(f"owner/moods/{name}.parquet")
    assert pairs("hf:owner/moods", "--subset", "english", "--split", "test") == [("oh no", "sad")]
    assert pairs("hf:owner/moods", "--subset", "german") == [("ach", "sad")]
    message = refusal("hf:owner/moods")
    assert "german" in message
    assert "--subset" in message


def test_null_and_na_stay_text_in_a_hub_data_set_of_csv_files():
    write("owner/words/train.csv", "text,label\nnull,a\nNA,b\n")
    assert pairs("hf:owner/words") == [("null", "a"), ("NA", "b")]


def test_a_damaged_saved_data_set_is_refused():
    write("saved/dataset_info.json", "{}")
    assert "saved is a damaged or incomplete data set" in refusal("saved")


def test_a_split_of_something_that_has_none_is_refused():
    assert "apply only to hf:" in refusal(write("a.csv", "text,label\nfine,a\n"), "--split", "test")
