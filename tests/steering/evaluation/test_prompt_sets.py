import pytest

from steering import InputError
from steering.evaluation.prompt_sets import prompt_sets


def test_the_bundled_prompts_leave_sixteen_of_each_kind_that_no_sweep_sees():
    subjective, factual = prompt_sets()
    assert (subjective.kind, subjective.decides, factual.kind, factual.decides) == (
        "subjective",
        True,
        "factual",
        False,
    )
    for own in (subjective, factual):
        assert own.sweep
        assert len(set(own.test) - set(own.sweep)) == len(own.test) >= 16


@pytest.mark.parametrize(("count", "tested"), [(2, 1), (9, 6), (17, 16), (20, 16), (49, 37)])
def test_every_prompt_of_a_users_file_is_used_once(tmp_path, count, tested):
    prompts = [f"prompt {number}" for number in range(count)]
    (tmp_path / "mine.txt").write_text("\ufeff" + "\r\n\r\n".join(prompts * 2))

    [own] = prompt_sets([tmp_path / "mine.txt"])

    assert (own.kind, own.decides, len(own.test)) == ("mine", True, tested)
    assert sorted(own.sweep + own.test) == sorted(prompts)


@pytest.mark.parametrize("content", [b" \n", b"\xff\xfe"])
def test_a_file_without_readable_prompts_is_refused(tmp_path, content):
    (tmp_path / "bad.txt").write_bytes(content)
    with pytest.raises(InputError, match=r"bad\.txt"):
        prompt_sets([tmp_path])
