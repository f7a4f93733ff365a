from hashlib import sha256

from jobs.corpus import Row, select


def rows_of(label, count, length=10):
    return [Row(f"{label}-{length}-{n}", "x" * length, label) for n in range(count)]


def take(rows, seed=0, limit=None, max_chars=None):
    return select(rows, seed=seed, limit=limit, max_chars=max_chars)


ROWS = rows_of("a", 50) + rows_of("b", 20) + rows_of("c", 2)


def test_classes_take_turns_until_each_runs_out():
    assert "".join(row.label for row in take(ROWS)) == "abc" * 2 + "ab" * 18 + "a" * 30


def test_a_class_is_ranked_by_the_hash_of_seed_and_id():
    rows = rows_of("a", 20)
    assert take(rows, seed=7) == sorted(rows, key=lambda row: sha256(f"7\t{row.id}".encode()).hexdigest())
    assert take(rows, seed=7) != take(rows, seed=8)


def test_a_larger_sample_begins_with_a_smaller_one():
    assert all(take(ROWS, limit=limit) == take(ROWS)[:limit] for limit in range(1, 80))


def test_the_order_depends_on_neither_row_order_nor_label_spelling():
    respelled = [row._replace(label="B") if row.label == "b" else row for row in reversed(ROWS)]
    assert [row.id for row in take(respelled)] == [row.id for row in take(ROWS)]


def test_max_chars_applies_before_the_classes_take_turns():
    rows = rows_of("a", 100, 49) + rows_of("b", 10, 49) + rows_of("b", 90, 50)
    sample = take(rows, limit=20, max_chars=50)
    assert "".join(row.label for row in sample) == "ab" * 10
    assert sample == take([row for row in rows if len(row.text) == 49], limit=20)
