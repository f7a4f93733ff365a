"""For `answer_only`: how many of a pass's last positions choose a token of the answer."""

import threading
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from steering.errors import InputError

GENERATING: ContextVar["GenerateCall | None"] = ContextVar("stylevec_generating", default=None)


def cache_in(*values: Any) -> Any:
    """Its keyword differs by model and by version of transformers."""
    return next((value for value in values if isinstance(value, Cache)), None)


class GenerateCall:
    """The arguments of a call of transformers' `generate`."""

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        given = {**dict(zip(("inputs", "generation_config"), args, strict=False)), **kwargs}
        self._given, self._configs = given, (given.get("generation_config"), model.generation_config)
        self.cache = cache_in(*kwargs.values())
        # The mask comes first, since it also covers what the cache holds.
        inputs = (given.get(name) for name in ("attention_mask", "inputs_embeds", "inputs", "input_ids"))
        self._prompt_length = next((own.shape[1] for own in inputs if isinstance(own, Tensor) and own.ndim > 1), 1)
        self._fewest = 0 if self._option("prefill_chunk_size") else 1  # a recurrent cache does not count its tokens

    def answer_positions(self, new: int, cache: Any) -> int:
        """Called once the first block has put the `new` positions in the cache."""
        length = new if cache is None else max(new, int(cache.get_seq_length()))
        return max(self._fewest, length - self._prompt_length + 1)

    def require_known_positions(self) -> None:
        for name, plain in {"guidance_scale": 1, "token_healing": False}.items():
            if self._option(name) not in (None, plain):
                raise InputError(f"{name} makes the model read another prompt, so answer_only fails. Leave one out.")

    def _option(self, name: str) -> Any:
        configured = (getattr(config, name, None) for config in self._configs)
        return self._given.get(name, next((value for value in configured if value is not None), None))


class LonePasses(threading.local):
    """Outside `generate`, a pass's answer is its last position, or all those whose logits it asks for.

    A loop without a cache reads its prompt again with one more token each time, and then all of those are the answer.
    """

    def __init__(self) -> None:
        self.answer_positions, self._asked, self._prompt = 0, 1, torch.empty(0, 0)

    def see_call(self, kwargs: Mapping[str, Any]) -> None:
        self._asked = max(1, kept) if isinstance(kept := kwargs.get("logits_to_keep"), int) else 1

    def see_input(self, embedded: Tensor, cache: Any) -> None:
        length, has_past = self._prompt.shape[1], cache is not None and cache.get_seq_length() > 0
        if (
            length
            and not has_past
            and embedded.shape[1] == length + self.answer_positions
            and torch.equal(embedded[:, :length], self._prompt)
        ):
            self.answer_positions += 1
        else:
            self._prompt, self.answer_positions = embedded.detach(), self._asked
