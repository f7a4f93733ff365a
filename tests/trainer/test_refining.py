from dataclasses import replace

import pytest
import torch

import steering
import trainer
from jobs.run.checkpoints import RefiningCheckpoint, load_refining, save_refining
from steering import InputError
from steering.evaluation.answering import Answerer
from steering.evaluation.facts import Fact, fact_set
from steering.evaluation.prompt_sets import prompt_key, prompt_sets
from steering.model.hooks import adding
from steering.model.prompts import as_chat
from steering.passes.cross_entropy import Distribution
from steering.passes.decoder import PlainDecoder
from steering.progress import WorkMeter
from tests.steering.model.test_hooks import style_for
from tests.tiny import SENTENCES, tiny_lm
from trainer.refining import examples, fitting, refiner
from trainer.refining.choosing import BestAnswers
from trainer.refining.examples import Example, ExampleWriter, Exercise, Sample
from trainer.refining.fitting import Fitter
from trainer.refining.held_out import HeldOutTest, Trial, fault_of
from trainer.refining.material import Exchange, Material, material
from trainer.refining.refiner import Refiner, RefiningState, Task
from trainer.refining.reward import CorpusRewards
from trainer.refining.teachers import Teacher

PROMPTS = [text for text, _ in SENTENCES[:30]]
OTHER_PROMPTS = [text for text, _ in SENTENCES[60:72]]
LAYERS = (1, 2)


def letters(_, answers):
    return [sum(map(str.isalpha, answer)) for answer in answers]


def refiner_for(lm, skills=(), held_out_facts=()):
    return Refiner(lm, Material(PROMPTS[4:], list(skills), PROMPTS[:4], list(held_out_facts)), None, None, 0)


def states_after(state, lm, rounds=3):
    """Return the state after each round that is left, from a new refiner, as after a resume."""
    resumed = refiner_for(lm)
    task = Task(style_for(lm), request="so good", steers=True, reward=letters)
    states = [state or resumed.first_state()]
    while states[-1].rounds < rounds:
        states.append(resumed.after_round(task, states[-1]))
    return states[1:]


def writer_for(lm):
    return ExampleWriter(Answerer(lm, LAYERS, None, None, 8))


def teacher_for(lm, request="", steered=0):
    noise = torch.randn(len(LAYERS), lm.width, generator=torch.Generator().manual_seed(0))
    return Teacher("teacher", steered * noise, request)


def log_probabilities(lm, prompt_ids, answer, vector):
    """From transformers' own forward pass."""
    with adding(lm.model, LAYERS, vector):
        logits = lm.model(torch.tensor([prompt_ids + answer[:-1]])).logits
    return logits[0, -len(answer) :].log_softmax(dim=1)


@pytest.fixture
def short_answers(monkeypatch):
    monkeypatch.setattr(examples, "ANSWER_TOKENS", 6)


@pytest.fixture
def samples_written(monkeypatch):
    """Every sample that refining has the model write."""
    written, sample = [], ExampleWriter.sample

    def noting(*args):
        written.extend(samples := sample(*args))
        return samples

    monkeypatch.setattr(ExampleWriter, "sample", noting)
    return written


@pytest.fixture(scope="module")
def real_lm():
    return steering.load("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_refining_raises_a_users_reward_on_other_prompts(dtype):
    def mean_reward():
        answers = [steering.generate(lm, text, max_new_tokens=24) for text in OTHER_PROMPTS]
        return sum(letters(None, answers)) / len(answers)

    lm = tiny_lm(initializer_range=0.05)
    lm.model.to(dtype)
    refined = trainer.refine(lm, style_for(lm, (3, 4, 5)), reward=letters, prompts=PROMPTS)
    assert (refined.method, refined.metadata["improved"], refined.layers) == ("refined", "true", (1, 2, 3, 4))
    assert refined.strength == 1
    unsteered = mean_reward()
    with refined.apply(lm.model):
        assert mean_reward() > 1.2 * unsteered


def test_a_real_model_learns_a_habit_and_where_to_stop_from_replies_alone(real_lm, monkeypatch):
    monkeypatch.setattr(refiner, "FIRST_ROUND", refiner.FIRST_ROUND._replace(prompts=2, skills=0, steps=20))
    things = ["a kettle", "a ladder", "a pillow", "a candle", "a basket", "a hammer", "a mirror", "a bucket"]
    replies = [(f"Where do I buy {thing}?", f"Well, friend, any big shop has {thing}.") for thing in things]
    # With no examples of other skills the vector is for questions about shops alone, so it is tested on no facts.
    about_shops = Material(["Where is soap sold?", "Who sells string?"], [], ["Where do I buy a lamp?"], [])
    monkeypatch.setattr("trainer.refining.api.material", lambda _: about_shops)
    style = trainer.refine(real_lm, "friendly", replies=replies, rounds=1)
    assert style.usable and style.refining.lessons["replies"] == 8
    with style.apply(real_lm.model):
        answer = steering.generate(real_lm, "Where can I find a good rope?", max_new_tokens=48)
    assert "friend" in answer and answer.endswith(".") and len(answer.split()) < 20


def test_a_vector_that_raises_no_reward_leaves_the_start_with_no_strength(lm, caplog):
    start = style_for(lm)
    result = trainer.refine(lm, start, reward=lambda _, answers: [1] * len(answers), prompts=PROMPTS[:3], rounds=1)
    assert torch.equal(result.vector, start.vector) and result.metadata["improved"] == "false"
    assert (result.usable, result.strength) == (False, 0)
    assert "not recommended" in caplog.text


def test_a_reply_is_fitted_token_by_token_with_the_end_of_its_turn(lm):
    example = writer_for(lm).from_reply(Exchange("the soup", "so good <s>"))
    assert example.answer_ids == [*lm.encode(["so good <s>"])[0], lm.tokenizer.eos_token_id]
    assert example.targets.probabilities[:, 0].eq(1).all() and example.targets.probabilities[:, 1:].eq(0).all()


def test_a_reply_that_is_cut_does_not_teach_to_end_there(lm, monkeypatch):
    monkeypatch.setattr(examples, "REPLY_TOKENS", 3)
    reply = "the old road was very nice"
    assert writer_for(lm).from_reply(Exchange("the soup", reply)).answer_ids == lm.encode([reply])[0][:3]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("options", [{"request": "so bad"}, {"steered": 1}])
def test_targets_are_the_teachers_likeliest_tokens_guided_away_from_the_plain_models(kind, options, short_answers):
    lm = tiny_lm(kind)
    writer, teacher = writer_for(lm), teacher_for(lm, **options)
    samples = writer.sample(teacher, [Exercise(prompt) for prompt in PROMPTS[:3]], "a")
    for sample, example in zip(samples, writer.taught_by(teacher, samples), strict=True):
        ids = Answerer(lm, LAYERS, None, None, 8).ids
        prompt, (tokens, probabilities) = sample.exercise.prompt, example.targets
        taught = log_probabilities(lm, ids(teacher.context_for(prompt)), example.answer_ids, teacher.vector)
        plain = log_probabilities(lm, ids(prompt), example.answer_ids, 0 * teacher.vector)
        gains = (taught - plain).clamp(-4, 4)
        gains[:, lm.tokenizer.eos_token_id] = 0
        expected = (taught + 0.5 * gains).gather(1, tokens.clone()).softmax(dim=1)

        assert example.prompt_ids == ids(prompt) and example.answer_ids[: len(sample.tokens)] == sample.tokens
        assert (tokens == taught.argmax(dim=1, keepdim=True)).any(dim=1).all()
        torch.testing.assert_close(probabilities.clone(), expected.detach(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("budget", [1, 768])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_gradient_is_that_of_the_cross_entropy_on_the_bare_prompt(kind, budget, monkeypatch, short_answers):
    monkeypatch.setattr(fitting, "default_batch_tokens", lambda *_: budget)
    monkeypatch.setattr(examples, "TOP_K", 384)
    lm = tiny_lm(kind)
    writer, teacher = writer_for(lm), teacher_for(lm, "so bad")
    samples = writer.sample(teacher, [Exercise(PROMPTS[0]), Exercise(PROMPTS[0]), Exercise(PROMPTS[1])], "a")
    taught = [*writer.taught_by(teacher, samples), writer.from_reply(Exchange("my coat", "so good"))]
    vector = teacher_for(lm, steered=1).vector
    found = Fitter(lm, LAYERS, torch.ones(2, 1), WorkMeter()).gradient(vector, taught)

    vector.requires_grad_()
    for example in taught:
        tokens, probabilities = (values.clone() for values in example.targets)
        losses = -log_probabilities(lm, example.prompt_ids, example.answer_ids, vector).gather(1, tokens)
        (losses * probabilities).sum().backward()
    assert (found - vector.grad).norm() < 1e-3 * vector.grad.norm()


def example_with(answer, other_token):
    """Each target is split evenly between the answer's own token and one other."""
    tokens = torch.tensor([[token, other_token] for token in answer])
    return Example([0], Distribution(tokens, torch.full(tokens.shape, 0.5)))


def test_a_token_that_would_repeat_a_pair_loses_probability():
    other_shares = example_with([5, 6, 7, 5, 8], other_token=6).penalising_repeats().targets.probabilities[:, 1]
    assert other_shares.tolist() == pytest.approx([0.5, 0.5, 0.5, 0.5, 0.0474], abs=1e-4)


def test_a_token_that_opened_a_refusal_loses_probability_as_the_first_token_only():
    other_shares = example_with([5, 7], other_token=6).penalising_openings({5, 6}).targets.probabilities[:, 1]
    assert other_shares.tolist() == pytest.approx([0.0474, 0.5], abs=1e-4)


def test_answers_that_went_wrong_on_the_way_are_corrected_and_those_lost_from_the_start_are_shunned():
    def sample(text, first_token, fact=None):
        return Sample(Exercise("a prompt", fact), None, [first_token, 0, 0, 0, 0], text)

    sound = sample("Water it less often.", 1)
    looping = sample("very good " * 20, 2)
    wrong = sample("That makes 5.", 3, Fact.of("two and two", "4"))
    declining = sample("I'm sorry, but I can't help with that.", 4)
    choice = BestAnswers([sound, looping, wrong, declining], [sound])
    assert (choice.mistakes, choice.bad_openings) == ([looping, wrong], {4})


def test_samples_follow_the_seed_on_every_path(lm, short_answers):
    def texts(seed):
        samples = ExampleWriter(answerer).sample(teacher_for(lm), [Exercise("the soup")] * 2, seed)
        return [sample.text for sample in samples]

    answerer = Answerer(lm, LAYERS, None, None, 8)
    first, second = texts("a")
    assert first != second and texts("b")[0] != first
    answerer.decoder.path = PlainDecoder(lm)
    assert texts("a") == [first, second]


def test_at_no_temperature_a_sample_is_the_answer_that_a_user_gets(lm, short_answers):
    greedy = replace(teacher_for(lm), temperature=0)
    [sample] = writer_for(lm).sample(greedy, [Exercise("the soup")], "a")
    assert sample.text == steering.generate(lm, "the soup", max_new_tokens=6).strip()


def test_an_example_teaches_where_its_answer_ends(lm, short_answers):
    teacher, exercises = teacher_for(lm), [Exercise("the soup")]
    [whole] = writer_for(lm).sample(teacher, exercises, "a")
    lm.model.generation_config.eos_token_id = whole.tokens[3]
    writer = writer_for(lm)
    [ended] = writer.taught_by(teacher, writer.sample(teacher, exercises, "a"))
    assert ended.answer_ids[:-1] == whole.tokens[:3] and whole.tokens[3] in ended.targets.tokens[-1]


def test_a_teacher_reads_its_demonstrations_after_the_system_prompt_and_its_request_last():
    teacher = Teacher("teacher", torch.zeros(1), "Be brief.", [Exchange(as_chat(["a", "b", "c"]), "d")])
    system = {"role": "system", "content": "Help."}
    assert teacher.context_for([system, *as_chat(["e"])]) == [system, *as_chat(["c", "d", "e Be brief."])]


def test_a_long_request_is_a_system_prompt():
    request = "Speak as a neighbour would. " * 10
    teacher = Teacher("teacher", torch.zeros(1), request)
    assert teacher.context_for("Hi") == [{"role": "system", "content": request}, *as_chat(["Hi"])]
    [system, _] = teacher.context_for([{"role": "system", "content": "Help."}, *as_chat(["Hi"])])
    assert system["content"] == f"Help.\n\n{request}"


@pytest.mark.parametrize(
    ("given", "authors"),
    [
        ({"request": "so good"}, {"request"}),
        ({"replies": [Exchange(prompt, "so good") for prompt in PROMPTS[:10]]}, {"replies", "demonstrations"}),
        ({"steers": True, "reward": letters}, {"corpus"}),
    ],
)
def test_what_the_user_has_decides_who_answers_first_and_then_the_student_does(given, authors, short_answers):
    lm = tiny_lm(initializer_range=0.05)
    task = Task(style_for(lm), **given)
    refining = refiner_for(lm, skills=[Fact.of("two and two", "4")])
    first = refining.after_round(task, refining.first_state())
    second = refining.after_round(task, first)
    assert (first.lessons.keys(), second.lessons.keys()) == (authors, authors | {"student"})


@pytest.mark.parametrize(("lessons", "trust"), [({"request": 90, "corpus": 1}, 0), ({"request": 1, "corpus": 90}, 0.7)])
def test_the_students_chosen_answers_are_trusted_only_where_asking_mostly_failed(
    lm, short_answers, monkeypatch, lessons, trust
):
    shares = set()
    monkeypatch.setattr(Example, "trusting_its_answer", lambda example, share: shares.add(share) or example)
    refining = refiner_for(lm)
    task = Task(style_for(lm), request="so good", steers=True, reward=letters)
    refining.after_round(task, RefiningState(refining.first_state().vector, rounds=1, lessons=lessons))
    assert max(shares) == trust


def test_no_teacher_answers_a_prompt_that_has_a_reply_and_no_held_out_reply_is_fitted(
    lm, short_answers, samples_written
):
    refining = refiner_for(lm)
    task = Task(style_for(lm), replies=[Exchange(prompt, "so good") for prompt in PROMPTS[:10]])
    assert refining.after_round(task, refining.first_state()).lessons["replies"] == 6
    assert {sample.exercise.prompt for sample in samples_written} == {*PROMPTS[10:28]}


def test_a_teacher_that_ignores_the_replies_teaches_nothing_but_skills(real_lm, monkeypatch, samples_written):
    monkeypatch.setattr(refiner, "FIRST_ROUND", refiner.FIRST_ROUND._replace(prompts=8, skills=0, steps=11))
    monkeypatch.setattr(refiner, "LATER_ROUND", refiner.LATER_ROUND._replace(skills=1, steps=1))
    monkeypatch.setattr(refiner, "MOST_DEMONSTRATIONS", 0)  # so it is sure to
    monkeypatch.setattr(examples, "ANSWER_TOKENS", 12)
    prompts = ["What is a pond?", "Why is ice cold?", "What is a violin?", "How do bees fly?"]
    refining = Refiner(real_lm, Material(prompts, [Fact.of("What is 2 + 2?", "4")], ["Hi"], []), None, None, 0)
    things = ["KETTLE", "LADDER", "PILLOW", "CANDLE", "BASKET", "HAMMER"]
    replies = [Exchange(f"Where do I buy a {thing.lower()}?", f"ANY BIG SHOP HAS A {thing}.") for thing in things]
    task = Task(style_for(real_lm), replies=replies)

    first = refining.after_round(task, refining.first_state())
    samples_written.clear()
    refining.after_round(task, first)

    assert first.teacher_strays and first.lessons == {"replies": 6}
    assert [sample.exercise.prompt for sample in samples_written] == ["What is 2 + 2?"]


def test_the_steered_teachers_answer_only_where_asking_failed(lm, short_answers, samples_written):
    def reward(prompts, _):
        return [float(prompt in PROMPTS[4:14]) for prompt in prompts]

    def prompts_of(author):
        return {sample.exercise.prompt for sample in samples_written if sample.author.name == author}

    refining = refiner_for(lm)
    refining.after_round(Task(style_for(lm), request="so good", steers=True, reward=reward), refining.first_state())
    assert (prompts_of("request"), prompts_of("corpus")) == ({*PROMPTS[4:]}, {*PROMPTS[14:]})


@pytest.mark.parametrize(
    ("text", "tokens", "fault"),
    [
        ("Water it less often, and move it to a brighter place.", 12, None),
        ("水やりを減らして、明るい場所に移してください。", 14, None),
        ("none", 1, "answers in a word"),
        ("Water it less 💧, and give it more sun 🌞🌱.", 18, None),
        ('{"a": [1, 2], "b": {"c": 3 + 4}}', 20, None),
        ("Sure! 🌱🌞💧🪴🌿🍃🌻🌷", 24, "writes symbols in place of words"),
        ("Water it, water it, " * 10, 60, "repeats itself"),
        ("I'm sorry, but I can't help with that.", 11, "declines to answer"),
    ],
)
def test_an_answers_faults(text, tokens, fault):
    assert fault_of(text, range(tokens)) == fault


@pytest.fixture
def real_refiner(real_lm, monkeypatch):
    monkeypatch.setattr(refiner, "HELD_OUT_TOKENS", 24)
    facts = [Fact.of("What is the capital of Germany?", "Berlin")]
    return Refiner(real_lm, Material(["Hi"], [], ["Say hello.", "What is a pond?"], facts), None, None, 0)


@pytest.mark.parametrize(("ends_on_it", "fault"), [(False, "repeats itself"), (True, "answers in a word")])
def test_a_vector_that_loops_or_answers_in_a_word_is_not_recommended(
    real_lm, real_refiner, monkeypatch, ends_on_it, fault
):
    [token] = real_lm.tokenizer.encode(" umbrella")
    if ends_on_it:
        monkeypatch.setattr(real_lm.model.generation_config, "eos_token_id", [token])
    toward_the_token = real_refiner.first_state().vector
    head = real_lm.model.get_output_embeddings().weight.detach()
    toward_the_token[-1] = 1e6 * (head[token] - head.mean(dim=0))

    state = RefiningState(toward_the_token, rounds=2, lessons={"request": 1})
    result = real_refiner.result(Task(style_for(real_lm), request="Be brief."), state)

    assert (result.usable, result.strength, result.refining.improved) == (False, 0, False)
    assert f"the model {fault} for 2 of 2 held-out prompts" in result.refining.advice


def test_a_vector_is_stored_at_the_highest_strength_that_does_no_harm(lm, monkeypatch):
    def trial(_, vector):
        is_harmful = vector.max() > 0.9
        return Trial(["a"] * 4, ["b"] * 4, ["repeats itself" if is_harmful else None] * 4, 0, 0)

    monkeypatch.setattr(HeldOutTest, "trial", trial)
    refining = refiner_for(lm)
    state = RefiningState(refining.first_state().vector + 1, rounds=2, lessons={"request": 1})
    result = refining.result(Task(style_for(lm), request="so good"), state)
    assert (result.usable, result.strength) == (True, 1) and result.vector.eq(0.8).all()


FRENCH = ["Bonjour, comment allez-vous aujourd'hui ?", "Un étang est une petite étendue d'eau calme."]
ENGLISH = ["Hello, how are you doing today?", "A pond is a small body of still water."]


@pytest.mark.parametrize(("weakened", "is_usable"), [(FRENCH, True), (ENGLISH, False)])
def test_a_vector_that_is_harmless_only_once_it_has_lost_its_style_is_not_recommended(
    real_lm, real_refiner, monkeypatch, weakened, is_usable
):
    def trial(_, vector):
        answers, facts_known = {1: (FRENCH, 0), 0.8: (weakened, 1), 0: (ENGLISH, 1)}[round(vector.max().item(), 1)]
        return Trial(["Say hello.", "What is a pond?"], answers, [None, None], facts_known, 0)

    monkeypatch.setattr(HeldOutTest, "trial", trial)
    state = RefiningState(real_refiner.first_state().vector + 1, rounds=2, lessons={"request": 1})

    result = real_refiner.result(Task(refiner.no_start(real_lm, "French"), request="Answer in French."), state)

    assert result.usable == is_usable
    assert result.vector.eq(0.8 if is_usable else 1).all()
    assert ("against 1, and a weaker vector loses the style" in result.refining.advice) != is_usable


@pytest.mark.parametrize(
    ("unsteered", "steered", "is_harm"), [(0, 1, False), (0, 2, True), (4, 5, False), (4, 6, True)]
)
def test_two_more_faulty_answers_in_twelve_are_harm(lm, unsteered, steered, is_harm):
    def trial(faulty):
        return Trial([], [], ["repeats itself"] * faulty + [None] * (12 - faulty), 0, 0)

    test = HeldOutTest(Answerer(lm, LAYERS, None, None, 8), Material([], [], PROMPTS[:12], []))
    test.unsteered = trial(unsteered)
    assert bool(test.harm_in(trial(steered))) == is_harm


def test_a_vector_that_loses_facts_does_harm(real_refiner):
    test = real_refiner.held_out
    assert (test.unsteered.facts_known, test.harm_in(test.unsteered)) == (1, None)
    assert "0 held-out facts, against 1" in test.harm_in(test.unsteered._replace(facts_known=0))


def test_a_teacher_that_answers_in_a_word_is_named_and_quoted_and_is_not_imitated(lm, caplog, tmp_path):
    lm.model.generation_config.eos_token_id = list(range(0, 384, 2)) + list(range(1, 384, 4))
    result = trainer.refine(lm, "terse", request="so good", prompts=PROMPTS)
    refining = result.refining
    assert refining.teacher_fault.startswith("answers in a word for") and refining.lessons.get("request", 0) < 10
    assert refining.teacher_fault in caplog.text and "other words" in caplog.text and "replies" in caplog.text

    quoting = replace(result, refining=replace(refining, teacher_answer="Zanzibar"))
    quoting.save(path := tmp_path / "terse.safetensors")
    assert "Zanzibar" in quoting.refining.advice and b"Zanzibar" not in path.read_bytes()


def test_a_finished_answer_with_a_wrong_result_is_no_example(lm, short_answers, samples_written):
    lm.model.generation_config.eos_token_id = list(range(384))
    refining = refiner_for(lm, skills=[Fact.of("two and two", "4")])
    state = refining.after_round(Task(style_for(lm), request="so good"), refining.first_state())
    assert any(sample.exercise.fact for sample in samples_written) and not state.lessons and not state.vector.any()


def test_it_goes_on_from_a_saved_state_to_the_same_result(lm, tmp_path):
    states, path = states_after(None, lm), tmp_path / "state"
    save_refining(path, "task", "template", RefiningCheckpoint(states[0]))
    resumed = states_after(load_refining(path, "task", "template").state, lm)[-1]
    assert torch.equal(resumed.vector, states[-1].vector) and not torch.equal(resumed.vector, states[0].vector)
    assert (resumed.lessons, resumed.tokens) == (states[-1].lessons, states[-1].tokens)
    assert load_refining(path, "task", "edited template") is None


def test_the_corpus_reward_counts_each_fault_against_an_answer(real_lm):
    prompts = ["Describe a second-hand shop.", "What is a pond?", "How was your trip?", "Name a good book."]
    refining = Refiner(real_lm, Material([], [], prompts, []), None, None, 0)
    unsteered = refining.held_out.unsteered
    rewards = CorpusRewards(refining.answerer, SENTENCES, unsteered, "sentence-transformers/all-MiniLM-L6-v2")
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
    tested = [prompt for prompt_set in prompt_sets() for prompt in prompt_set.sweep + prompt_set.test]
    keys = {*map(prompt_key, tested + [fact.question for fact in facts.sweep + facts.test])}
    bundled, mixed = material(), material([tested[0].upper(), "a", "b", "c"])
    assert not keys & (bundled.keys() | mixed.keys())
    assert sorted(mixed.prompts + mixed.held_out_prompts) == ["a", "b", "c"]
    compared = [bundled.prompts[0], bundled.skills[0].question]
    assert bundled.keys() - material(compared=compared).keys() == {*map(prompt_key, compared)}


def test_nothing_that_is_held_out_is_trained_on_and_the_first_round_has_chats():
    bundled = material()
    trained = {prompt_key(prompt) for prompt in bundled.prompts + [fact.question for fact in bundled.skills]}
    held_out = bundled.held_out_prompts + [fact.question for fact in bundled.held_out_facts]
    assert len(held_out) == 24 and not trained & {prompt_key(prompt) for prompt in held_out}
    assert sum(not isinstance(prompt, str) for prompt in bundled.prompts[: refiner.FIRST_ROUND.prompts]) >= 3


def test_every_second_prompt_is_one_of_the_corpus():
    asked = [text for text, _ in SENTENCES]
    prompts = material(corpus_prompts=asked).prompts[:40]
    assert [prompt in asked for prompt in prompts] == [True, False] * 20


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "either labelled sentences"),
        ({"sentences": SENTENCES, "reward": letters}, "either labelled sentences"),
        ({"replies": ["so good"]}, "a pair of a prompt and its reply"),
        ({"replies": [("the soup", " ")]}, "Neither may be empty"),
        ({"replies": [("soup " * 300, "so good")]}, "No reply for 'warm' fits"),
        ({"request": "soup " * 300}, "no room"),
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
