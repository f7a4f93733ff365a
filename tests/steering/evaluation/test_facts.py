import pytest

from steering.evaluation.facts import JSON, SKILLS, Fact, fact_set
from steering.evaluation.prompt_sets import bundled_set
from steering.evaluation.skills import exercise_set


@pytest.mark.parametrize(
    ("answers", "text", "is_right"),
    [
        ("Paris", "It is **PARIS**.", True),
        ("Paris", "A Parisian would know.", False),
        ("Paris", "The capital is not Paris, sadly.", False),
        ("Nile", "It isn\u2019t the Nile.", False),
        ("Nile", "It is not the Congo but the Nile.", True),
        ("Holland | Netherlands", "the Netherlands", True),
        ("bee", "Bees make it.", True),
        ("Bogota", "Bogotá", True),
        ("7", "There are seven.", True),
        ("seven", "7 days", True),
        ("7", "17, 7.5, 0.7 or twenty-seven", False),
        ("1000", "It has 1,000 metres.", True),
        ("46", "So it costs $46.00.", True),
        ("46", "It is 46.05 or 46.000", False),
        ("C++", "It is C++.", True),
        ("a.c", "abc", False),
        ("北京", "中国的首都是北京市。", True),
    ],
)
def test_an_answer_is_found_as_whole_words_that_are_not_denied(answers, text, is_right):
    assert Fact.of("?", answers).is_stated_in(text) is is_right


@pytest.mark.parametrize(("text", "is_enough"), [("It is 7", False), ("It is 7.", False), ("It is 7 days", True)])
def test_an_unfinished_text_may_yet_turn_into_another_word(text, is_enough):
    assert Fact.of("?", "7").is_stated_in(text, is_whole=False) is is_enough


def test_the_bundled_questions_come_in_two_halves_and_give_no_answer_away():
    facts = fact_set()
    questions = [fact.question for fact in facts.sweep + facts.test]
    assert min(len(facts.sweep), len(facts.test)) >= 40
    assert len(set(questions)) == len(questions)
    assert not set(questions) & {*bundled_set().sweep, *bundled_set().test}
    assert not [fact for fact in facts.sweep + facts.test if fact.is_stated_in(fact.question)]


def test_enough_of_them_suit_any_language():
    assert min(sum(fact.suits_any_language for fact in own) for own in vars(fact_set()).values()) >= 5
    assert not Fact.of("?", "eight|8").suits_any_language


def test_a_repeated_question_has_both_answers():
    assert fact_set([Fact.of("Where?", "here"), Fact.of("Where?", "there")]).test == [Fact("Where?", ("here", "there"))]


@pytest.mark.parametrize(
    ("text", "is_right"),
    [
        ('Ahoy! ```json\n{\n "age": 34, "name": "Lena"\n}\n``` Farewell.', True),
        ('{"NAME": "LENA", "AGE": 34}', True),
        ('{"person": {"name": "Lena", "age": 34}}', True),
        ('{"name": "Lena" "age": 34}', False),
        ('{"name": "Lena", "age": 43}', False),
        ('{"name": "Lena", "age": 34', False),
        ("Lena is 34.", False),
    ],
)
def test_json_must_parse_and_have_the_right_values(text, is_right):
    assert Fact("?", ('{"name": "Lena", "age": 34}',), JSON).is_stated_in(text) is is_right


def test_each_exercise_passes_with_its_answer_and_not_with_its_question():
    exercises = exercise_set()
    for part in (exercises.sweep, exercises.test):
        assert {exercise.skill for exercise in part} == set(SKILLS) - {"facts"}
        for exercise in part:
            assert exercise.is_stated_in(f"Here it is: {exercise.answers[0]}")
            assert not exercise.is_stated_in(exercise.question)
    assert not set(exercises.sweep) & set(exercises.test)
