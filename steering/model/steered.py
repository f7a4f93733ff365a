"""Adding vectors to the residual stream, at the right positions and rows however the model is run."""

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, GenerationMixin

from steering.errors import InputError
from steering.model.architecture import find_blocks, hidden_of, streams_of, with_hidden
from steering.model.edits import change
from steering.model.scope import Scope, Shared, current_scopes, replacing

log = logging.getLogger(__name__)

GENERATING: ContextVar["GenerateCall | None"] = ContextVar("stylevec_generating", default=None)

MARK = "stylevec_steering"  # on a KV cache: what steered it, and for how many positions


def cache_in(*values: Any) -> Any:
    """Its keyword differs by model and by version of transformers."""
    return next((value for value in values if isinstance(value, Cache)), None)


class GenerateCall:
    """The arguments of a call of transformers' `generate`, from which `answer_only` learns where the prompt ends."""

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


class Steering(Scope):
    """`signature` identifies a user's vector and strength. With it, a KV cache steered otherwise is refused."""

    def __init__(
        self,
        model: Any,
        layers: Sequence[int],
        vectors: Tensor,
        answer_only: bool,
        where: Tensor | None,
        signature: str | None,
    ) -> None:
        super().__init__(self._hooked)
        self.answer_only, self.signature, self.is_by_row = answer_only, signature, vectors.ndim == 3
        self.blocks = find_blocks(model)
        self._model, self.layers, self.edits, self._where = model, layers, vectors, where
        self._lone, self._has_warned = LonePasses(), False

    @property
    def is_uniform(self) -> bool:
        """Whether every row is steered alike, at all positions or at all of its answer's."""
        return not self.is_by_row and self._where is None

    @contextmanager
    def _hooked(self) -> Iterator[None]:
        with _GENERATE, ExitStack() as hooks:
            if self.answer_only:
                hooks.enter_context(self._model.register_forward_pre_hook(self._see_call, with_kwargs=True))
                hooks.enter_context(self.blocks[0].register_forward_pre_hook(self._see_input, with_kwargs=True))
            for layer, vector in zip(self.layers, self.edits.unbind(-2), strict=True):
                # Before other hooks, such as the one that collects `output_hidden_states`.
                hook = partial(self._add, vector)
                hooks.enter_context(self.blocks[layer].register_forward_hook(hook, prepend=True, with_kwargs=True))
            yield

    # If another thread takes a hook off in the middle of a pass, torch calls it without the keywords.
    def _see_call(self, _: Any, args: tuple[Any, ...], *rest: Any) -> None:
        if self.is_current():
            self._lone.see_call(rest[0])

    def _see_input(self, _: Any, args: tuple[Any, ...], *rest: Any) -> None:
        if self.is_current() and not GENERATING.get():
            self._lone.see_input(args[0] if args else rest[0]["hidden_states"], cache_in(*args, *rest[0].values()))

    def _add(self, vector: Tensor, _: Any, args: tuple[Any, ...], *rest: Any) -> Any:
        if not self.is_current() or len(rest) < 2:
            return self._warn_of_outsider()
        kwargs, output = rest
        hidden, cache = hidden_of(output).clone(), cache_in(*args, *kwargs.values())
        streams = streams_of(hidden, self._model.config)
        rows, positions = streams.shape[:2]
        steered = positions
        if self.answer_only:
            call = GENERATING.get()
            steered = min(positions, call.answer_positions(positions, cache) if call else self._lone.answer_positions)
        if self.signature and cache is not None:
            _mark(cache, positions, [own.signature for own in steering_here() if own.blocks is self.blocks])
        added = change(streams[:, positions - steered :], _for_each_row(vector, rows)[..., None, None, :])
        if self._where is not None:
            added = added * self._where.to(hidden)[..., None, None]
        streams[:, positions - steered :].add_(added)
        return with_hidden(output, hidden)

    def _warn_of_outsider(self) -> None:
        if self.signature and not self._has_warned and not current_scopes():
            self._has_warned = True
            log.warning("Code outside the `apply` block ran the model unsteered. To steer it, give it its own block.")


def _for_each_row(vector: Tensor, rows: int) -> Tensor:
    if vector.ndim == 1 or len(vector) == rows:
        return vector
    if rows % len(vector):
        raise InputError(f"There are {len(vector)} strengths for a batch of {rows}. Give one, or one for each row.")
    return vector.repeat_interleave(rows // len(vector), dim=0)  # as `generate` repeats rows for beams and samples


def steering_here(model: Any = None) -> list[Steering]:
    """What steers here, or what steers this model here."""
    scopes = [scope for scope in current_scopes() if isinstance(scope, Steering)]
    return [own for own in scopes if model is None or own.blocks in model.modules()]


def is_steering_hook(hook: Any) -> bool:
    return isinstance(getattr(getattr(hook, "func", hook), "__self__", None), Steering)


def _mark(cache: Any, new: int, signatures: list[str | None]) -> None:
    length = int(cache.get_seq_length())
    before, known = getattr(cache, MARK, ([], 0))
    is_alike = length <= new or (before == signatures and known >= length - new)
    setattr(cache, MARK, (signatures if is_alike else None, length))


def _require_alike(cache: Any, steering: Sequence[Steering]) -> None:
    """A cache holds the prompt as it was steered then. `answer_only` needs it unsteered."""
    if cache is None or not (length := int(cache.get_seq_length())) or not any(own.signature for own in steering):
        return
    signatures, known = getattr(cache, MARK, ([], length))
    if signatures != [own.signature for own in steering if not own.answer_only] or known < length:
        raise InputError(
            "This KV cache was filled under other steering than this block gives a prompt. Leave it out, or fill it "
            "inside the block, or with answer_only before the block."
        )


@contextmanager
def _watching_generate() -> Iterator[None]:
    """A forward pass cannot tell where the prompt ends, so `generate` is asked."""
    generate, start_batching = GenerationMixin.generate, GenerationMixin.init_continuous_batching

    @wraps(generate)
    def watched(model: Any, *args: Any, **kwargs: Any) -> Any:
        if not (steering := steering_here(model)):
            return generate(model, *args, **kwargs)
        call = GenerateCall(model, args, kwargs)
        if any(own.answer_only for own in steering):
            call.require_known_positions()
        if not GENERATING.get():  # or else it drafts for another call, which checks each token
            _require_alike(call.cache, steering)
        with ExitStack() as held:
            for own in steering:  # a streaming thread's answer stays steered to its end, even if the block ends first
                held.enter_context(own.held)
            held.callback(GENERATING.reset, GENERATING.set(call))
            return generate(model, *args, **kwargs)

    @wraps(start_batching)
    def checked(model: Any, *args: Any, **kwargs: Any) -> Any:
        if any(own.answer_only or own.is_by_row for own in steering_here(model)):
            raise InputError(
                "Continuous batching packs all prompts and answers into one row, so it takes neither answer_only nor "
                "a strength for each row. Use `generate` with another cache."
            )
        return start_batching(model, *args, **kwargs)

    with (
        replacing(GenerationMixin, "generate", watched),
        replacing(GenerationMixin, "init_continuous_batching", checked),
    ):
        yield


_GENERATE = Shared(_watching_generate)
