import pytest

from steering.evaluation.prompt_sets import bundled_set, prompt_key, prompt_sets, transcript
from steering.model.prompts import as_chat, last_turn, with_system


def test_the_bundled_test_has_no_prompt_of_the_sweep_and_some_come_again_as_a_third_turn():
    tasks, chats = prompt_sets()
    assert (tasks.decides, len(tasks.sweep), len(set(tasks.test) - set(tasks.sweep))) == (True, 12, 24)
    assert (chats.decides, chats.sweep) == (False, [])
    assert [last_turn(chat) for chat in chats.test] == tasks.test[:8]
    assert {len(chat) for chat in chats.test} == {5}


@pytest.mark.parametrize(("count", "swept", "tested"), [(1, 0, 1), (8, 0, 8), (20, 4, 16), (500, 12, 24)])
def test_the_prompts_of_a_users_rows_go_to_the_test_first_and_bundled_ones_fill_up(count, swept, tested):
    own = [f"prompt {number}" for number in range(count)]
    prompts, chats = prompt_sets(row_prompts=own)
    assert (len(prompts.sweep), len(prompts.test)) == (12, 24)
    assert (len(set(own) & set(prompts.sweep)), len(set(own) & set(prompts.test))) == (swept, tested)
    assert not set(prompts.sweep) & set(prompts.test)
    assert last_turn(chats.test[0]) in own


def test_a_users_prompt_that_is_also_a_bundled_one_is_not_on_both_sides():
    prompts, _ = prompt_sets(row_prompts=[bundled_set().sweep[0].upper()])
    assert not set(map(prompt_key, prompts.sweep)) & set(map(prompt_key, prompts.test))


def test_a_reader_is_shown_every_turn_but_no_system_prompt():
    chat = with_system(as_chat(["Hi", "Hello", "Why?"]), "secret")
    assert transcript(chat) == "user: Hi\nassistant: Hello\nuser: Why?"


@pytest.mark.parametrize(("count", "tested"), [(2, 1), (9, 6), (17, 16), (20, 16), (49, 37)])
def test_every_prompt_of_a_user_is_used_once(count, tested):
    prompts = [f"prompt {number}" for number in range(count)]
    own, _ = prompt_sets([("mine", prompts * 2)])
    assert (own.kind, own.decides, len(own.test)) == ("mine", True, tested)
    assert sorted(own.sweep + own.test) == sorted(prompts)
