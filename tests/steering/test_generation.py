import pytest
import torch
from tokenizers.processors import TemplateProcessing

import steering
from steering import InputError, LanguageModel
from steering.model.continuation import continue_rows
from steering.model.prompts import prompt_ids
from tests.tiny import CHAT_TEMPLATE, tiny_lm, tiny_model, tiny_tokenizer


def with_tokenizer(**changes):
    """Its tokenizer adds BOS by itself, as Llama's does."""
    tokenizer = tiny_tokenizer(**changes)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return LanguageModel(tiny_model(), tokenizer)


def rendered(lm, *args, **options):
    return lm.tokenizer.decode(prompt_ids(lm, *args, **options))


def test_a_chat_template_that_holds_bos_gives_one_bos():
    lm = with_tokenizer()
    assert lm.tokenizer("hi").input_ids[0] == 0
    assert rendered(lm, "hi", system="be kind") == "<s>system: be kind\nuser: hi\nassistant:"


def test_a_chat_template_with_no_system_turn_gets_the_system_prompt_in_the_users():
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    lm = with_tokenizer(chat_template=refusal + CHAT_TEMPLATE)
    assert rendered(lm, "hi", system="be kind") == "<s>user: be kind\n\nhi\nassistant:"


def test_with_no_chat_template_the_prompt_is_read_as_it_is():
    assert rendered(with_tokenizer(chat_template=None), "hi") == rendered(with_tokenizer(), "hi", "none") == "<s>hi"


def test_alpaca_has_its_own_preamble_unless_a_system_prompt_replaces_it():
    lm, body = with_tokenizer(), "\n\n### Instruction:\nhi\n\n### Response:\n"
    assert rendered(lm, "hi", "alpaca").startswith("<s>Below is an instruction")
    assert rendered(lm, "hi", "alpaca").endswith(f"the request.{body}")
    assert rendered(lm, "hi", "alpaca", "be kind") == f"<s>be kind{body}"


def test_a_template_file_is_filled_once_and_other_braces_stay_text(tmp_path):
    template = tmp_path / "template.txt"
    template.write_text("<s>{system} {0} {x.y}: {prompt}")
    assert rendered(with_tokenizer(), r"{system}\1", str(template), "S") == r"<s>S {0} {x.y}: {system}\1"


def test_a_template_file_must_exist_and_hold_the_prompt(lm, tmp_path):
    with pytest.raises(InputError, match="not alpaca, none or a readable"):
        prompt_ids(lm, "hi", str(tmp_path / "template.txt"))
    (tmp_path / "template.txt").write_text("Answer:")
    with pytest.raises(InputError, match=r"has no \{prompt\}"):
        prompt_ids(lm, "hi", str(tmp_path / "template.txt"))


def test_an_empty_prompt_starts_from_the_first_token(lm):
    assert prompt_ids(lm, "", "none") == [0]


def test_gpt2_gives_a_left_padded_prompt_the_logits_of_an_unpadded_one():
    lm, short, long = tiny_lm("gpt2"), [0, 40], [0, 50, 51, 52, 53, 54, 55]
    seen = []
    with lm.model.lm_head.register_forward_hook(lambda _, __, logits: seen.append(logits[0, -1])):
        padded = continue_rows(lm, [short, long], 6)[0]
    assert padded == continue_rows(lm, [short], 6)[0]
    torch.testing.assert_close(seen[0], lm.model(torch.tensor([short])).logits[0, -1], atol=1e-3, rtol=0)


def test_generation_is_greedy_whatever_the_models_config_prefers(lm):
    greedy = steering.generate(lm, "hi", max_new_tokens=12)
    lm.model.generation_config.update(do_sample=True, temperature=5.0, repetition_penalty=5.0)
    assert steering.generate(lm, "hi", max_new_tokens=12) == greedy


def test_an_answer_ends_at_the_end_token(lm):
    [answer] = continue_rows(lm, [[0, 40]], 6)
    lm.model.generation_config.eos_token_id = [answer[3]]
    assert continue_rows(lm, [[0, 40]], 6) == [answer[: answer.index(answer[3])]]


def test_a_prompt_past_the_models_context_is_refused(lm):
    with pytest.raises(InputError, match="pass the 256"):
        steering.generate(lm, "soup " * 300)
