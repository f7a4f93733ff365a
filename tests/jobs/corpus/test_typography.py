import pytest

from jobs.corpus.typography import Typography

WRITTEN = "Well, Ann paid 3.5 at 10:30 on example.org. Really?"


@pytest.mark.parametrize(
    ("corpus", "expected"),
    [
        (["Ay , madam .", "Is it so ?"], "Well , Ann paid 3.5 at 10:30 on example.org . Really ?"),
        (["good , cheap food .", "why ?", "I left ."], "well , ann paid 3.5 at 10:30 on example.org . really ?"),
        (["Oui, madame.", "Vraiment ?"], "Well, Ann paid 3.5 at 10:30 on example.org. Really ?"),
        (["One , slip.", "Yes, sir.", "no, sir."], WRITTEN),
        (["你好", "42"], WRITTEN),
        ([], WRITTEN),
    ],
)
def test_a_text_takes_on_what_most_of_the_corpus_does(corpus, expected):
    assert Typography.of(corpus).applied_to(WRITTEN) == expected


def test_spaces_that_the_corpus_does_not_have_are_closed():
    assert Typography.of(["Yes, sir."]).applied_to("Wait ... no , sir .") == "Wait... no, sir."
