"""Answers a file of prompts with transformers alone, as a user's own script would. It imports nothing of stylevec.

python -m benchmarks.plain_generate MODEL DTYPE PROMPTS NEW_TOKENS
"""

import sys
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

BATCH_ROWS = 64


def main(name: str, dtype: str, prompts_file: str, new_tokens: str) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype.removeprefix("torch."))
    chats = [[{"role": "user", "content": prompt}] for prompt in Path(prompts_file).read_text("utf-8").splitlines()]
    for start in range(0, len(chats), BATCH_ROWS):
        batch = tokenizer.apply_chat_template(
            chats[start : start + BATCH_ROWS], add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        output = model.generate(**batch, do_sample=False, max_new_tokens=int(new_tokens))
        print(*tokenizer.batch_decode(output[:, batch["input_ids"].shape[1] :], skip_special_tokens=True), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
