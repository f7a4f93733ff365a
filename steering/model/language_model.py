"""A causal language model with its tokenizer."""

from collections.abc import Sequence
from typing import Any

import torch

from steering.model import architecture

# Far past what a sentence vector can reproduce; it bounds the memory and time that one stray document can take.
MAX_SENTENCE_TOKENS = 512


class LanguageModel:
    """Wraps a model that is already in memory. `steering.load` makes one.

    Args:
        model: A decoder-only transformers model with its output head. It is put in eval mode.
        tokenizer: Its tokenizer.
    """

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.name: str = model.name_or_path or type(model).__name__
        architecture.require_decoder_only(model.config, self.name)
        self.model = model.eval()
        self.tokenizer = tokenizer
        self.depth = len(architecture.find_blocks(model))
        self.width = architecture.width(model.config)

    @property
    def device(self) -> torch.device:
        return architecture.input_device(self.model)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's tokens, as plain text: nothing is added or cut, and `<|im_end|>` is no control token."""
        if not texts:
            return []
        return self.tokenizer(list(texts), add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids

    def first_token(self) -> int:
        """BOS, or for a model with none the token that ends the document before, or else a full stop.

        Qwen's chat models have no BOS, and their EOS ends a turn. Their config's BOS is the end of a document.
        """
        configured = getattr(self.model.config.get_text_config(), "bos_token_id", None)
        is_special = configured in self.tokenizer.added_tokens_decoder  # a config's default may suit another tokenizer
        known = (self.tokenizer.bos_token_id, configured if is_special else None, self.tokenizer.eos_token_id)
        return next((token for token in known if token is not None), self.encode(["."])[0][-1])

    def max_sentence_tokens(self, start_ids: Sequence[int]) -> int:
        context = architecture.context_length(self.model.config)
        return min(MAX_SENTENCE_TOKENS, context - len(start_ids)) if context else MAX_SENTENCE_TOKENS
