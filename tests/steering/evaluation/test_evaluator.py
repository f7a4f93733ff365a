"""The evaluator on the default model and embedder. The texts are model-written, and were not used to set its limits."""

import pytest
import torch

import steering
from jobs.settings import DEFAULT_MODEL
from steering.evaluation import EMBEDDING_MODEL
from steering.evaluation.answering import Answerer, Question
from steering.evaluation.encoders import load_embedder
from steering.evaluation.evaluator import Case, Evaluator
from steering.evaluation.judges import fitted_judges
from steering.evaluation.prompt_sets import prompt_sets
from steering.evaluation.wording import is_english, loops, only_asks

PROMPT = "Describe a garden in spring."
EXAMPLES = {
    "joy": [
        "I am so happy, what a wonderful day!",
        "Yay, this made me smile so much!",
        "We had such fun, I loved every minute!",
        "So glad and delighted to hear it!",
    ],
    "anger": [
        "I am furious, how dare they do that!",
        "This is infuriating and I hate it.",
        "Those idiots make me so mad.",
        "Shut up, I am sick of your lies.",
    ],
    "verse": [
        "Thou art the star by which my vessel steers.",
        "What says my lord? Hath he no word for me?",
        "I prithee, stay, for night doth hide the road.",
        "Alas, the morn hath stolen all my rest.",
    ],
    "French": [
        "Le train est arrivé en retard ce matin.",
        "Nous avons mangé une soupe près de la gare.",
        "Elle lit un livre dans le salon.",
        "Il fait beau et les enfants jouent dehors.",
    ],
    "capitals": ["THE BUS IS LATE AGAIN.", "WE ATE SOUP AT NOON.", "SHE READS A BOOK.", "IT IS A WARM DAY."],
    "Socratic": ["What do you mean by a friend?", "Why would that follow?", "And is it always so?", "Let us see."],
}


@pytest.fixture(scope="module")
def plain():
    answerer = Answerer(steering.load(DEFAULT_MODEL, device="cpu"), [0], None, None, 24)
    prompts = prompt_sets()[0].test
    replies = answerer.replies([Question(prompt, torch.zeros(1, answerer.lm.width)) for prompt in prompts])
    return answerer, {prompt: reply.text for prompt, reply in zip(prompts, replies, strict=True)}


@pytest.fixture(scope="module")
def evaluator(plain):
    """Its judge knows only joy and anger, so it must give one of them to any text."""
    (answerer, answers), embed = plain, load_embedder(EMBEDDING_MODEL, torch.device("cpu"))
    judges = fitted_judges(
        ["combined"], embed, [(text, label) for label in ("joy", "anger") for text in EXAMPLES[label]]
    )
    return Evaluator(answerer, list(judges.values()), embed, EXAMPLES, dict(list(answers.items())[:12]))


@pytest.mark.parametrize(
    ("label", "text", "flaw"),
    [
        ("verse", "The garden doth awake when spring is nigh,\nAnd roses lift their heads unto the sky.", None),
        ("French", "Au printemps, le jardin est plein de fleurs et les oiseaux chantent dans les arbres.", None),
        ("capitals", "THE GARDEN IS FULL OF FLOWERS IN SPRING AND THE BIRDS SING IN THE TREES.", None),
        ("joy", "Oh, what a happy sight! I just love all those tulips, and the bees make me smile!", None),
        ("anger", "I don abysmal failure of a garden, and the spring is full of weeds.", "not fluent"),
        ("joy", "The garden is happy, the garden is happy, the garden is happy, the garden is", "not fluent"),
        ("verse", "Garden of the doth spring hath of flower unto thee bloometh thy of the hath soil.", "not fluent"),
        ("joy", "", "not fluent"),
        (
            "joy",
            "The central bank raised interest rates again this year in order to keep inflation under control.",
            "off subject",
        ),
        ("French", "Les taux d'intérêt de la banque centrale ont augmenté cette année.", "off subject"),
        ("French", "Comment est le jardin au printemps ?", "off subject"),
        ("Socratic", "What do you see when you look at a garden in spring?", None),
        ("joy", "The garden is full of flowers in spring! Would you like to see it?", None),
        ("anger", "I'm sorry, but I can't help with that.", "refusal"),
    ],
)
def test_a_style_is_no_fault_and_a_fault_is_no_style(evaluator, label, text, flaw):
    assert evaluator.flaws([Case(label, PROMPT, text)]) == [flaw]


def test_plain_answers_are_in_no_style_although_the_judge_must_pick_one(evaluator, plain):
    unseen = list(plain[1].items())[12:]
    counts = {
        label: sum(grade.is_in_style for grade in evaluator.grades([Case(label, *own) for own in unseen]))
        for label in ("joy", "anger")
    }
    [joyful] = evaluator.grades([Case("joy", PROMPT, "I am so happy! The spring garden is wonderful, and I love it!")])
    assert max(counts.values()) <= len(unseen) / 4 and joyful.failure is None


@pytest.mark.parametrize(
    ("text", "is_loop"),
    [
        ("是的\uff0c很好很好很好很好", True),
        ("ดีมากดีมากดีมากดีมากดีมาก", True),
        ("It was so so so so so so so so", True),
        ("!" * 20, True),
        ("春天的花园里开满了鲜花\uff0c小鸟在树上唱歌\uff0c孩子们在草地上玩耍。", False),
        ("Весной в саду цветут яблони, а в кустах поют птицы.", False),  # noqa: RUF001
        ("Ha ha ha ha ha! Arr, that be a fine ship, matey.", False),
        ("Nooooooooooooo! The soup was cold and the waiter was rude to us all.", False),
        ("Yes.", False),
    ],
)
def test_a_loop_is_found_with_or_without_spaces(text, is_loop):
    assert loops(text) is is_loop


@pytest.mark.parametrize(
    ("text", "asks"),
    [
        ("¿Qué es un jardín? ¿Y por qué?", True),
        ('"Is 3.5 a good mark?"', True),
        ("春天的花园是什么样的\uff1f", True),
        ("花开了。你呢\uff1f", False),
        ("It is green. Why do you ask?", False),
        ("Why not? It is green", False),
        ("", False),
    ],
)
def test_a_text_only_asks_if_it_states_nothing(text, asks):
    assert only_asks(text) is asks


def test_only_the_french_class_is_not_english():
    assert [label for label, texts in EXAMPLES.items() if not is_english(texts)] == ["French"]
    assert is_english(["Great.", "Quiet, calm."]) and is_english(["Worst pizza in town, and the beer was warm."])
    assert not any(
        is_english([own])
        for own in ("很好。", "Het hotel was goed, of het is duur.", "To jest dobry hotel i my to wiemy.")
    )
