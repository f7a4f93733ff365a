"""A causal language model with its tokenizer."""

import copy
import datetime
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from transformers import AddedToken

from steering.errors import InputError
from steering.model import architecture
from steering.model.chat import ChatTemplate, source_of

# Far past what a sentence vector can reproduce; it bounds the memory and time that one stray document can take.
MAX_SENTENCE_TOKENS = 512


class LanguageModel:
    """Wraps a model that is already in memory. `steering.load` makes one.

    Args:
        model: A decoder-only transformers model with its output head. It is put in eval mode.
        tokenizer: Its tokenizer.
    """

    def __init__(self, model: Any, tokenizer: Any) -> None:
        inner = architecture.unwrapped(model)
        if not callable(tokenizer) or not hasattr(tokenizer, "decode"):
            raise InputError(f"A {type(tokenizer).__name__} is no tokenizer. Give one from AutoTokenizer.")
        self.name: str = inner.name_or_path or type(inner).__name__
        can_use_wrapper = hasattr(model, "generate") and hasattr(model, "config")
        self.model = (model if can_use_wrapper else inner).eval()
        self.tokenizer = tokenizer
        self.depth = len(architecture.find_blocks(inner))
        self.width = architecture.width(inner.config)
        self.date = datetime.date.today()  # which some chat templates write into every prompt
        self.kept_decoder: tuple[object, Any] | None = None  # with the state of the weights that it was made from
        self._chat: ChatTemplate | None = None

    @property
    def chat(self) -> ChatTemplate:
        if not self._chat or (self._chat.source, self._chat.date) != (source_of(self.tokenizer), self.date):
            self._chat = ChatTemplate(self.tokenizer, self.date)
        return self._chat

    @property
    def device(self) -> torch.device:
        return architecture.input_device(self.model)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenise each text as plain text: nothing is added or cut, and `<|im_end|>` is no control token."""
        if not texts:
            return []
        marks = self.chat.ordinary_marks
        has_marks = any(mark in text for mark in marks for text in texts)
        tokenizer = self._tokenizer_without_marks if has_marks else self.tokenizer
        return tokenizer(list(texts), add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids

    @cached_property
    def _tokenizer_without_marks(self) -> Any:
        """A copy in which all marks of roles are special tokens, since only those can be kept as text."""
        tokenizer = copy.deepcopy(self.tokenizer)
        tokenizer.add_tokens([AddedToken(mark, special=True) for mark in self.chat.ordinary_marks], special_tokens=True)
        return tokenizer

    def first_token(self) -> int:
        """Return BOS, or for a model with none, the token that ends the previous document, or else a full stop.

        Qwen's chat models have no BOS, and their EOS ends a turn. Their config's BOS is the end of a document.
        """
        configured = getattr(self.model.config.get_text_config(), "bos_token_id", None)
        is_special = configured in self.tokenizer.added_tokens_decoder  # a config's default may suit another tokenizer
        candidates = (self.tokenizer.bos_token_id, configured if is_special else None, self.tokenizer.eos_token_id)
        for token in candidates:
            if token is not None:
                return token
        return self.encode(["."])[0][-1]

    def max_sentence_tokens(self, start_ids: Sequence[int]) -> int:
        context = architecture.context_length(self.model.config)
        return min(MAX_SENTENCE_TOKENS, context - len(start_ids)) if context else MAX_SENTENCE_TOKENS


def require_generating(lm: object) -> None:
    if not isinstance(lm, LanguageModel):
        raise InputError(
            f"A {type(lm).__name__} was given where a LanguageModel goes. Make one with `steering.load(NAME)` or "
            "`steering.LanguageModel(model, tokenizer)`."
        )
    architecture.require_head(lm.model)
