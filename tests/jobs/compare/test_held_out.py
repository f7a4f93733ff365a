"""The rows and prompts that a run keeps from its vectors."""

import json

import pytest

from jobs import api
from jobs.compare.held_out import judge_rows, own_prompts
from jobs.compare.pairs import held_out_pairs
from jobs.corpus import Row
from jobs.corpus.corpus import held_out_ids
from jobs.run.folder import Run
from jobs.run.styles import read_styles
from steering import InputError
from steering.evaluation.prompt_sets import prompt_key

SENTENCES = [(f"{label} {number}", label) for number in range(500) for label in "ab"]
PAIRS = [(f"{label} {number}", label, f"why {number}") for number in range(40) for label in ("warm", "cold")]


@pytest.fixture
def made(model_dir, tmp_path):
    def make(rows, name="run", **flags):
        return Run.open(api.activations(rows, model=model_dir, layers=0, out=tmp_path / name, **flags).path)

    return make


def column(rows, name):
    return set(rows[name].to_pylist())


@pytest.mark.parametrize(
    ("flags", "rows", "borrowed"),
    [({}, 200, 0), ({"limit": 600}, 400, 0), ({"activation_limit": 1000}, 200, 0), ({"hold_out": 0}, 1000, 1000)],
)
def test_no_judge_shares_a_row_with_a_vector_unless_nothing_is_held_out(made, flags, rows, borrowed):
    run = made(SENTENCES, **flags)
    found = judge_rows(run, ["a", "b"])
    texts = {*found.texts["a"], *found.texts["b"]}
    assert (len(texts), len(texts & column(run.used_rows, "text")), found.from_the_run) == (rows, borrowed, borrowed)


def test_nor_with_the_vectors_of_a_rival_run(made):
    run, rival = made(SENTENCES, limit=20), made(SENTENCES, "rival", limit=600, seed=1)
    texts = judge_rows(run, ["a", "b"], [rival]).texts
    assert len(texts["a"]) >= 100 and not set(texts["a"]) & column(rival.used_rows, "text")


def test_the_same_rows_are_held_out_whatever_the_seed_and_however_the_run_grows(made):
    first, other = made(SENTENCES, limit=20), made(SENTENCES, "other", limit=20, seed=5)
    grown = made(SENTENCES, limit=1000)
    assert column(first.held_out, "id") == column(other.held_out, "id") == column(grown.held_out, "id")
    assert (len(grown.selection), api.status(grown.path).held_out) == (800, 200)
    with pytest.raises(InputError, match=r"--hold-out 0\.2, which cannot change"):
        made(SENTENCES, hold_out=0)


def test_a_large_corpus_holds_out_only_what_the_judges_need():
    rows = [Row(f"{label}{number}", "text", label) for number in range(10_000) for label in "ab"]
    assert len(held_out_ids(rows, 0.2)) == 2500


def test_what_the_model_wrote_for_a_held_out_row_is_held_out_with_it():
    users = [Row(f"u{number}", "text", "mine") for number in range(20)]
    written = [Row(f"w{number}", "text", "neutral", "", "", True, f"u{number}") for number in range(20)]
    held_out = held_out_ids(users + written, 0.2)
    assert len(held_out) == 8 and {key[1:] for key in held_out if "u" in key} == {
        key[1:] for key in held_out if "w" in key
    }


def test_a_prompt_that_training_has_is_no_test(made):
    assert own_prompts(made([(text, label, "Write a review.") for text, label in SENTENCES[:40]])) == []


def test_the_users_prompts_and_pairs_are_the_test_and_refining_has_read_none(made, model_dir):
    run = made(PAIRS)
    api.refine(run.path, label="warm", from_="activation", embedding_model=model_dir)
    comparison = api.compare(run.path, methods="refined", strengths=1, max_new_tokens=2, embedding_model=model_dir)

    held_out = column(run.held_out, "prompt")
    prompts = comparison.protocol.prompts[0]
    assert len(held_out) == 8 and set(prompts.test[:8]) == held_out
    assert "8 of the 24 test prompts are from your rows" in " ".join(comparison.notes)
    assert {pair.prompt for pair in held_out_pairs(run, ["cold", "warm"], None)} == held_out
    assert not held_out & (column(run.used_rows, "prompt") | column(run.refining_rows, "prompt"))
    seen = read_styles(run.path)["refined"]["warm"].refining.seen_prompts
    assert seen and not [prompt for prompt in prompts.sweep + prompts.test if prompt_key(prompt) in seen]


def test_the_system_prompt_of_a_users_chats_stays_off_the_page(made, model_dir):
    def chat(prompt):
        return json.dumps([{"role": "system", "content": "sesame"}, {"role": "user", "content": prompt}])

    run = made([(text, label, chat(prompt)) for text, label, prompt in PAIRS])
    api.compare(run.path, methods="activation,prompted", strengths=1, max_new_tokens=2, embedding_model=model_dir)
    page = (run.path / "report.html").read_text()
    assert f"user: {own_prompts(run)[0][-1]['content']}" in page and "sesame" not in page
