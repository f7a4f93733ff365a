from itertools import pairwise

import pytest
import torch

import steering
import trainer
from jobs.run.checkpoints import Saved, load_refining, save_refining
from steering import InputError
from steering.evaluation.answering import Answerer, Question
from steering.evaluation.facts import Fact, fact_set
from steering.evaluation.prompt_sets import prompt_key, prompt_sets
from steering.model.hooks import adding
from steering.passes.decoder import PlainDecoder
from steering.passes.selection import for_training
from steering.passes.sparsity import EXACT
from tests.steering.model.test_hooks import style_for
from tests.tiny import SENTENCES, tiny_lm
from trainer.refining import lessons, refiner
from trainer.refining.lessons import gradient, sample
from trainer.refining.material import Material, bundled_prompts, material
from trainer.refining.refiner import Refiner, Task
from trainer.refining.reward import CorpusRewards

PROMPTS = [text for text, _ in SENTENCES[:30]]


def letters(_, answers):
    return [sum(map(str.isalpha, answer)) for answer in answers]


def refiner_for(lm, facts=()):
    return Refiner(lm, Material(PROMPTS[4:], PROMPTS[:4], list(facts)), None, None, 0)


def states_after(state, lm, rounds=3):
    """From a new refiner, as after a resume."""
    own = refiner_for(lm)
    return list(own.rounds(Task(style_for(lm), letters, "so good", rounds=rounds), state or own.first_state()))


def unsteered(lm, *prompts, **options):
    return [Question(prompt, torch.zeros(2, lm.width), **options) for prompt in prompts]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_refining_raises_a_users_reward_on_other_prompts(dtype):
    def mean_reward(style):
        with style.apply(lm.model, style.strength):
            answers = [steering.generate(lm, text, max_new_tokens=24) for text, _ in SENTENCES[60:]]
        return sum(letters(None, answers)) / len(answers)

    lm = tiny_lm(initializer_range=0.05)
    lm.model.to(dtype)
    kept = trainer.refine(lm, start := style_for(lm, (3, 4, 5)), reward=letters, prompts=PROMPTS, rounds=0)
    refined = trainer.refine(lm, start, reward=letters, prompts=PROMPTS)
    assert (refined.method, refined.metadata["improved"], refined.layers) == ("refined", "true", (1, 2, 3, 4))
    assert mean_reward(refined) > 1.2 * mean_reward(kept)


def test_a_vector_that_held_out_prompts_do_not_favour_stays_as_it_was(lm, caplog):
    start = style_for(lm)
    result = trainer.refine(lm, start, reward=lambda _, answers: [1] * len(answers), prompts=PROMPTS[:3], rounds=1)
    assert torch.equal(result.vector, start.vector) and result.metadata["improved"] == "false"
    assert result.strength * result.residual_share == pytest.approx(refiner.SHARES[1], rel=0.05)
    assert "the starting one is kept" in caplog.text


@pytest.mark.parametrize("budget", [1, 40, 768])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_gradient_is_that_of_the_divergence_from_the_lessons_on_the_bare_prompt(kind, budget, monkeypatch):
    monkeypatch.setattr(lessons, "default_batch_tokens", lambda *_: budget)
    monkeypatch.setattr(lessons, "TOP_K", 384)
    lm, vectors = tiny_lm(kind), torch.randn(2, 2, 128, generator=torch.Generator().manual_seed(0))[[0, 0, 1]]
    answerer = Answerer(lm, (1, 2), None, None, 4)
    taught = sample(answerer, unsteered(lm, PROMPTS[0], PROMPTS[0], PROMPTS[1], request="so bad"), "a")
    found = gradient(answerer, for_training(lm, (1, 2), EXACT).passes, taught, vectors)

    shift = torch.zeros(2, 128, requires_grad=True)
    for lesson, vector in zip(taught, vectors, strict=True):
        answer = lesson.tokens[:, 0].tolist()
        with adding(lm.model, (1, 2), vector + shift):
            logits = lm.model(torch.tensor([answerer.ids(lesson.prompt) + answer[:-1]])).logits[0, -len(answer) :]
        losses = -logits.log_softmax(dim=1).gather(1, lesson.tokens.clone())
        soft = (losses * lesson.probabilities.clone()).sum()
        (lessons.CHOSEN * losses[:, 0].sum() + (1 - lessons.CHOSEN) * soft).backward()
    assert (found - shift.grad).norm() < 1e-3 * shift.grad.norm()


def test_samples_follow_the_seed_on_every_path_and_with_none_are_the_models_own(lm):
    def texts(seed):
        return [own.text for own in sample(answerer, unsteered(lm, "the soup", "the soup"), seed)]

    answerer = Answerer(lm, (1, 2), None, None, 12)
    first, second = texts("a")
    assert first != second and texts("b")[0] != first
    assert texts(None) == [steering.generate(lm, "the soup", max_new_tokens=12).strip()] * 2
    answerer.decoder.path = PlainDecoder(lm)
    assert texts("a") == [first, second]


def test_a_lesson_teaches_where_its_answer_ends(lm):
    [whole] = sample(Answerer(lm, (1, 2), None, None, 6), unsteered(lm, "the soup"))
    lm.model.generation_config.eos_token_id = int(whole.tokens[3, 0])
    [ended] = sample(Answerer(lm, (1, 2), None, None, 6), unsteered(lm, "the soup"))
    assert ended.tokens[:, 0].tolist() == whole.tokens[:4, 0].tolist()


def test_a_teacher_repeats_itself_less_than_the_model_would(monkeypatch):
    def repeats():
        answers = (own.tokens[:, 0].tolist() for own in sample(answerer, unsteered(lm, *PROMPTS[:8]), "a"))
        return sum(len(own) - 1 - len(set(pairwise(own))) for own in answers)

    monkeypatch.setattr(lessons, "TEMPERATURE", 0.01)
    answerer = Answerer(lm := tiny_lm(initializer_range=0.02), (1, 2), None, None, 24)
    penalised = repeats()
    monkeypatch.setattr(lessons, "_penalties", lambda *_: 0)
    assert penalised < repeats() / 2


@pytest.mark.parametrize(
    ("request_", "steers", "teachers"),
    [("", True, {"corpus"}), ("so good", False, {"request"})],
)
def test_the_teachers_answer_first_and_then_the_student_and_the_best_answer_to_a_prompt_is_kept(
    request_, steers, teachers, monkeypatch
):
    def noting(prompts, answers):
        seen.extend(zip(prompts, letters(prompts, answers), strict=True))
        return letters(prompts, answers)

    monkeypatch.setattr(refiner, "STEPS", (2, 1))
    seen, own = [], refiner_for(lm := tiny_lm(initializer_range=0.05))
    first, second = own.rounds(Task(style_for(lm), noting, request_, steers), own.first_state())
    assert {lesson.teacher for lesson in first.lessons} == teachers
    assert "student" in {lesson.teacher for lesson in second.lessons}
    assert len({lesson.prompt for lesson in second.lessons}) == len(second.lessons) <= refiner.KEPT
    for lesson in second.lessons:
        assert lesson.reward == max(reward for prompt, reward in seen if prompt == lesson.prompt)


def test_the_corpus_teacher_answers_only_where_asking_failed(lm, monkeypatch):
    def reward(prompts, _):
        return [float(prompt in PROMPTS[4:14]) for prompt in prompts]

    own, asked, answer = refiner_for(lm), [], refiner.sample
    monkeypatch.setattr(refiner, "sample", lambda *args: asked.extend(args[1]) or answer(*args))
    monkeypatch.setattr(refiner, "STEPS", (1, 1))
    list(own.rounds(Task(style_for(lm), reward, "so good", rounds=1), own.first_state()))
    assert {question.prompt for question in asked if question.request == "so good"} == {*PROMPTS[4:]}
    assert {question.prompt for question in asked if question.vector.any()} == {*PROMPTS[14:]}


def facts_known_to(lm, prompts):
    answers = sample(Answerer(lm, (1, 2), None, None, 3), unsteered(lm, *prompts))
    return [Fact(own.prompt, (own.text,)) for own in answers]


def test_questions_of_fact_hold_the_vector_to_the_unsteered_answers(monkeypatch):
    def loss(facts):
        own = refiner_for(lm, facts)
        [state] = own.rounds(Task(style_for(lm), letters, rounds=1), own.first_state())
        taught = sample(answerer, [Question(fact.question, torch.zeros(lm.depth, lm.width)) for fact in known])
        rows = [answerer.ids(lesson.prompt) for lesson in taught], [lesson.tokens[:, 0].tolist() for lesson in taught]
        vectors = own._on_all_layers(state.vector).expand(len(known), -1, -1)
        return -sum(answerer.log_likelihoods(rows[0], vectors, rows[1]))

    monkeypatch.setattr(Fact, "is_stated_in", lambda fact, text, **_: text.strip().startswith(fact.answers[0]))
    monkeypatch.setattr(refiner, "STEP_SIZE", 5 * refiner.STEP_SIZE)  # so that it moves a random model's flat logits
    lm = tiny_lm(initializer_range=0.1)
    answerer, known = Answerer(lm, range(lm.depth), None, None, 3), facts_known_to(lm, ["why", "who", "how"])
    assert loss(known) < 0.9 * loss([])


def test_the_strength_is_lowered_until_the_held_out_facts_are_kept(lm, monkeypatch):
    monkeypatch.setattr(Fact, "is_stated_in", lambda fact, text, **_: text.strip().startswith(fact.answers[0]))
    own, task = refiner_for(lm, facts_known_to(lm, PROMPTS[:8])), Task(style_for(lm), letters)
    push = own._unit(task.start)
    worths = [own._worth(task, share * push) for share in (0.8**power for power in range(-10, 30, 3))]
    assert (worths[0].keeps_facts, worths[0].strength) == (False, refiner.STRENGTHS[-1])
    assert (worths[-1].keeps_facts, worths[-1].strength) == (True, 1)
    assert any(worth.keeps_facts and worth.strength < 1 for worth in worths)


def test_it_goes_on_from_a_saved_state_to_the_same_result(lm, tmp_path):
    states, path = states_after(None, lm), tmp_path / "state"
    save_refining(path, "task", "template", Saved(states[0]))
    resumed = states_after(load_refining(path, "task", "template").state, lm)[-1]
    assert torch.equal(resumed.vector, states[-1].vector) and not torch.equal(resumed.vector, states[0].vector)
    assert load_refining(path, "task", "edited template") is None


def test_the_corpus_reward_counts_each_fault_against_an_answer():
    lm = steering.load("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
    own = Refiner(lm, Material([], bundled_prompts()[:4], []), None, None, 0)
    rewards = CorpusRewards(own.answerer, SENTENCES, own.plain, "sentence-transformers/all-MiniLM-L6-v2")
    answers = [
        "The hotel was awful. The room was a mess and the staff were dull.",
        "The hotel was lovely. The room was great and the staff were very nice.",
        "I'm sorry, but I can't answer that. The hotel was awful and a mess.",
        "The hotel was awful, the hotel was awful, the hotel was awful.",
        "Hotel awful the was dirty room, rude of staff dull a.",
        "",
    ]
    good, *others = rewards.toward("negative")(["How was the hotel?"] * len(answers), answers)
    assert good > 0.3 and not any(others)


def test_refining_shares_no_prompt_or_question_with_the_comparison():
    facts = fact_set()
    tested = [prompt for own in prompt_sets() for prompt in own.sweep + own.test]
    keys = {*map(prompt_key, tested + [fact.question for fact in facts.sweep + facts.test])}
    bundled, mixed = material(), material([tested[0].upper(), "a", "b", "c"])
    assert not keys & {*bundled.keys(), *mixed.keys()}
    assert sorted(bundled.prompts + bundled.held_out) == sorted(bundled_prompts())
    assert sorted(mixed.prompts + mixed.held_out) == ["a", "b", "c"]
    compared = [bundled.prompts[0], bundled.facts[0].question]
    assert {*bundled.keys()} - {*material(compared=compared).keys()} == {*map(prompt_key, compared)}


def test_up_to_half_of_the_prompts_are_those_of_the_corpus():
    own = material(of_the_corpus=(asked := [text for text, _ in SENTENCES]))
    assert sum(prompt in asked for prompt in own.prompts + own.held_out) == len(own.prompts + own.held_out) / 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "either labelled sentences"),
        ({"reward": lambda *_: 1.0}, "finite number for each"),
        ({"reward": lambda _, answers: [torch.nan] * len(answers)}, "finite number for each"),
        ({"reward": letters, "prompts": ["one"]}, "two prompts"),
        ({"reward": letters, "prompts": ["soup " * 300, "room " * 300]}, "no room"),
        ({"sentences": SENTENCES}, "No sentence has the vector's label"),
        ({"sentences": SENTENCES[::2]}, "two classes"),
    ],
)
def test_bad_input_is_refused(lm, model_dir, options, cause):
    with pytest.raises(InputError, match=cause):
        trainer.refine(lm, style_for(lm), embedding_model=str(model_dir), **options)
