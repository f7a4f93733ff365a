import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast

import steering
from steering import InputError, LanguageModel
from steering.generation import Streamer
from steering.model.continuation import continue_rows
from steering.model.hooks import adding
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


@pytest.mark.parametrize(
    "preferred",
    [
        {"do_sample": True, "temperature": 5.0, "repetition_penalty": 5.0},
        {"penalty_alpha": 0.6, "top_k": 4},
        {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 1.0, "num_return_sequences": 2},
        {"dola_layers": "high", "guidance_scale": 3.0, "no_repeat_ngram_size": 1, "max_length": 3},
        {"suppress_tokens": list(range(2, 300)), "forced_eos_token_id": 1, "prompt_lookup_num_tokens": 2},
    ],
)
def test_generation_is_greedy_whatever_the_models_config_prefers(lm, preferred):
    greedy = steering.generate(lm, "hi", max_new_tokens=12)
    vars(lm.model.generation_config).update(preferred)
    assert steering.generate(lm, "hi", max_new_tokens=12) == greedy


def test_an_answer_ends_at_the_end_token(lm):
    [answer] = continue_rows(lm, [[0, 40]], 6)
    lm.model.generation_config.eos_token_id = [answer[3]]
    assert continue_rows(lm, [[0, 40]], 6) == [answer[: answer.index(answer[3])]]


def test_a_prompt_past_the_models_context_is_refused(lm):
    with pytest.raises(InputError, match="pass the 256"):
        steering.generate(lm, "soup " * 300)


def test_a_template_that_passes_over_the_system_turn_still_gets_its_text():
    lm = with_tokenizer(chat_template=CHAT_TEMPLATE.replace("in messages", "in messages if turn.role != 'system'"))
    assert rendered(lm, "be kind", system="be kind") == "<s>user: be kind\n\nbe kind\nassistant:"


def test_messages_go_into_a_chat_template_or_any_other(lm):
    texts = {"system": "S", "user": "a", "assistant": "b"}
    messages = [*({"role": role, "content": text} for role, text in texts.items()), {"role": "user", "content": "c"}]
    assert rendered(lm, messages) == "<s>system: S\nuser: a\nassistant: b\nuser: c\nassistant:"
    turn = "### Instruction:\n{}\n\n### Response:\n"
    assert rendered(lm, messages, "alpaca") == f"S\n\n{turn.format('a')}b\n\n{turn.format('c')}"
    assert steering.generate(lm, messages[:2], max_new_tokens=4) == steering.generate(
        lm, "a", system="S", max_new_tokens=4
    )
    for bad, cause in [(messages[:3], "user's turn"), ([], "user's turn"), ([{"text": "a"}], "no message")]:
        with pytest.raises(InputError, match=cause):
            steering.generate(lm, bad)
    with pytest.raises(InputError, match="one text"):
        steering.generate(lm, ["a", "b"])


def test_end_tokens_and_stop_strings_may_be_given_or_configured(lm):
    [answer] = continue_rows(lm, [[0, 40]], 12)
    assert steering.generate(lm, [0, 40], eos_token_id=answer[2]) == lm.tokenizer.decode(answer[:2])
    place = next(place for place, token in enumerate(answer) if place and lm.tokenizer.decode(token).strip().isalpha())
    lm.model.generation_config.stop_strings = [lm.tokenizer.decode(answer[place])]
    assert steering.generate(lm, [0, 40]) == lm.tokenizer.decode(answer[: place + 1])


def test_prompt_and_answer_spell_the_tokens_where_a_tokenizer_drops_a_leading_space():
    words = Tokenizer(models.WordLevel({f"\u2581w{number}": number for number in range(384)}, unk_token="\u2581w0"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    lm, pieces = LanguageModel(tiny_model(), PreTrainedTokenizerFast(tokenizer_object=words)), []
    answer = steering.generate(lm, "w5 w6", max_new_tokens=3, streamer=Streamer(lm, pieces.append))
    assert "w5 w6" + answer == lm.tokenizer.decode([5, 6, *continue_rows(lm, [[5, 6]], 3)[0]])
    assert "".join(pieces) == answer and len(pieces) == 3


def test_an_overflow_is_an_error_and_not_an_empty_answer(lm):
    with adding(lm.model.half(), [1, 2], torch.full((2, lm.width), 6e4)), pytest.raises(InputError, match="overflowed"):
        steering.generate(lm, "hi")


def test_an_adapter_is_named_as_one(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match=r"PEFT adapter.*merge_and_unload"):
        steering.load(tmp_path)


def test_the_head_is_not_copied_for_each_row():
    lm = tiny_lm("gpt2")
    lm.model.requires_grad_(False)
    head_shape = list(lm.model.get_output_embeddings().weight.T.shape)
    with torch.profiler.profile(record_shapes=True) as profile:
        continue_rows(lm, [[1, 2, 3], [4, 5, 6], [7, 8, 9]], 1)
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    assert head_shape in shapes
    assert [3, *head_shape] not in shapes
