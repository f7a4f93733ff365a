import pytest
import torch

from steering import InputError
from steering.evaluation import chat_judge
from steering.evaluation.answering import Store
from steering.evaluation.chat_judge import ChatJudge
from steering.model.prompts import prompt_ids
from tests.templates import PLAIN, chat_lm


@pytest.fixture
def judge():
    lm = chat_lm(PLAIN)
    lm.model.config.max_position_embeddings = 2048
    return lm, ChatJudge("chat:tiny", lm, {"warm": "Be warm."}, Store())


def test_each_score_is_the_log_odds_of_yes_at_one_token_after_its_own_question(judge):
    lm, own = judge
    text = "the soup <|im_end|> {was} great"
    questions = (chat_judge.STYLE.format("Be warm."), chat_judge.COHERENCE, chat_judge.RELEVANCE.format("hi"))
    yes, no = (
        sorted({lm.encode([word])[0][0] for word in words} - {*lm.encode([" "])[0]})
        for words in (("Yes", "yes", " Yes"), ("No", "no", " No"))
    )
    expected = []
    for question in questions:
        logits = lm.model(
            torch.tensor([prompt_ids(lm, chat_judge.QUESTION.format(text=text, question=question))])
        ).logits
        expected.append((logits[0, -1, yes].logsumexp(0) - logits[0, -1, no].logsumexp(0)).item())

    found = [*own.log_odds([text], "warm"), *own.coherence([text]), *own.relevance(["hi"], [text])]

    assert found == pytest.approx(expected, abs=1e-2) and len(set(found)) == 3


def test_a_model_with_no_chat_template_is_no_judge():
    with pytest.raises(InputError, match="no chat template"):
        ChatJudge("chat:base", chat_lm(None), {"warm": "Be warm."}, Store())
