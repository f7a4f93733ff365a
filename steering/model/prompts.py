"""From a user's prompt to the tokens that a model expects."""

import re
from pathlib import Path

import jinja2

from steering.errors import InputError
from steering.model.language_model import LanguageModel
from steering.text_files import read_text

# The format that Alpaca was tuned on (Taori et al. 2023). Its tokenizer carries no chat template.
ALPACA_SYSTEM = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request."
)
ALPACA = "### Instruction:\n{prompt}\n\n### Response:\n"


def prompt_ids(lm: LanguageModel, prompt: str, template: str | None = None, system: str | None = None) -> list[int]:
    """`template` is "alpaca", "none" or a file. By default it is the model's chat template, if there is one."""
    if template is None and lm.tokenizer.chat_template:
        return lm.tokenizer(_chat(lm, prompt, system), add_special_tokens=False).input_ids
    text = read_template(template or "none")
    system = system or (ALPACA_SYSTEM if template == "alpaca" else "")
    if system and "{system}" not in text:
        text = "{system}\n\n" + text
    # One pass and no str.format, so that braces in the template or the prompt stay text.
    text = re.sub(r"\{(prompt|system)\}", lambda slot: prompt if slot[1] == "prompt" else system, text)
    has_bos = bool(lm.tokenizer.bos_token) and text.startswith(lm.tokenizer.bos_token)
    return lm.tokenizer(text, add_special_tokens=not has_bos).input_ids or [lm.first_token()]


def read_template(template: str) -> str:
    if template in (built_in := {"none": "{prompt}", "alpaca": ALPACA}):
        return built_in[template]
    if not (file := Path(template).expanduser()).exists():
        raise InputError(f"The prompt template {template} is not alpaca, none or a file.")
    text = read_text(file)
    if "{prompt}" not in text:
        raise InputError(f"The prompt template {template} has no {{prompt}}. Put that where the prompt goes.")
    return text


def _chat(lm: LanguageModel, prompt: str, system: str | None) -> str:
    turns = [{"role": "system", "content": system}] if system else []
    turns.append({"role": "user", "content": prompt})
    try:
        return lm.tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    except jinja2.TemplateError as error:
        if system:  # some templates, such as Gemma 2's, have no system turn
            return _chat(lm, f"{system}\n\n{prompt}", None)
        raise InputError(f"The chat template of {lm.name} failed: {error}. Choose a --prompt-template.") from error
