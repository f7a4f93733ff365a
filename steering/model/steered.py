"""Adding vectors to the residual stream, at the right positions and rows however the model is run."""

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

import torch
import transformers  # Its names load when they are first used, which spares a second to what only reads vectors.
from torch import Tensor

from steering.errors import InputError
from steering.model.architecture import find_blocks, hidden_of, streams_of, with_hidden
from steering.model.edits import change
from steering.model.scope import Scope, SharedContext, current_scopes, replacing

log = logging.getLogger(__name__)

GENERATING: ContextVar["GenerateCall | None"] = ContextVar("stylevec_generating", default=None)

MARK = "stylevec_steering"  # on a KV cache: what steered it, and for how many positions


def cache_in(*values: Any) -> Any:
    """Return the KV cache among these arguments. Its keyword differs by model and by version of transformers."""
    return next((value for value in values if isinstance(value, transformers.Cache)), None)


class GenerateCall:
    """The arguments of a call of transformers' `generate`, from which `answer_only` learns where the prompt ends."""

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        positional = dict(zip(("inputs", "generation_config"), args, strict=False))
        self._arguments = {**positional, **kwargs}
        self._configs = (self._arguments.get("generation_config"), model.generation_config)
        self.cache = cache_in(*kwargs.values())
        self._prompt_length = self._find_prompt_length()
        # A recurrent cache does not count its tokens, so only a prompt that is read in chunks can have no answer.
        self._fewest_positions = 0 if self._option("prefill_chunk_size") else 1

    def answer_positions(self, new: int, cache: Any) -> int:
        """Count the answer's positions so far, once the first block has put the `new` ones in the cache."""
        length = new if cache is None else max(new, int(cache.get_seq_length()))
        return max(self._fewest_positions, length - self._prompt_length + 1)

    def require_known_positions(self) -> None:
        for name, plain in {"guidance_scale": 1, "token_healing": False}.items():
            if self._option(name) not in (None, plain):
                raise InputError(f"{name} makes the model read another prompt, so answer_only fails. Leave one out.")

    def _find_prompt_length(self) -> int:
        # The mask comes first, since it also covers what the cache holds.
        for name in ("attention_mask", "inputs_embeds", "inputs", "input_ids"):
            value = self._arguments.get(name)
            if isinstance(value, Tensor) and value.ndim > 1:
                return value.shape[1]
        return 1

    def _option(self, name: str) -> Any:
        if name in self._arguments:
            return self._arguments[name]
        configured = (getattr(config, name, None) for config in self._configs)
        return next((value for value in configured if value is not None), None)


class LonePasses(threading.local):
    """Outside `generate`, a pass's answer is its last position, or all those whose logits it asks for.

    A loop without a cache reads its prompt again with one more token each time, and then all of those are the answer.
    """

    def __init__(self) -> None:
        self.answer_positions = 0
        self._logits_asked_for = 1
        self._prompt = torch.empty(0, 0)

    def see_call(self, kwargs: Mapping[str, Any]) -> None:
        logits_to_keep = kwargs.get("logits_to_keep")
        self._logits_asked_for = max(1, logits_to_keep) if isinstance(logits_to_keep, int) else 1

    def see_input(self, embedded: Tensor, cache: Any) -> None:
        has_past = cache is not None and cache.get_seq_length() > 0
        if not has_past and self._continues_last_pass(embedded):
            self.answer_positions += 1
        else:
            self._prompt = embedded.detach()
            self.answer_positions = self._logits_asked_for

    def _continues_last_pass(self, embedded: Tensor) -> bool:
        prompt_length = self._prompt.shape[1]
        if not prompt_length or embedded.shape[1] != prompt_length + self.answer_positions:
            return False
        return torch.equal(embedded[:, :prompt_length], self._prompt)


class Steering(Scope):
    """Hooks a model's blocks while an `apply` block is open.

    `signature` identifies a user's vector and strength. With it, a KV cache that was steered otherwise is refused.
    """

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
        self.blocks = find_blocks(model)
        self.layers = layers
        self.edits = vectors
        self.is_by_row = vectors.ndim == 3
        self.answer_only = answer_only
        self.signature = signature
        self._model = model
        self._where = where
        self._lone = LonePasses()
        self._has_warned = False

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
            kwargs = rest[0]
            embedded = args[0] if args else kwargs["hidden_states"]
            self._lone.see_input(embedded, cache_in(*args, *kwargs.values()))

    def _add(self, vector: Tensor, _: Any, args: tuple[Any, ...], *rest: Any) -> Any:
        if not self.is_current() or len(rest) < 2:
            return self._warn_of_outsider()
        kwargs, output = rest
        cache = cache_in(*args, *kwargs.values())
        hidden = hidden_of(output).clone()
        streams = streams_of(hidden, self._model.config)
        rows, positions = streams.shape[:2]
        steered = streams[:, positions - self._count_steered(positions, cache) :]
        if self.signature and cache is not None:
            signatures = [steering.signature for steering in steering_here() if steering.blocks is self.blocks]
            _mark(cache, positions, signatures)

        added = change(steered, _for_each_row(vector, rows)[..., None, None, :])
        if self._where is not None:
            added = added * self._where.to(hidden)[..., None, None]
        steered.add_(added)
        return with_hidden(output, hidden)

    def _count_steered(self, positions: int, cache: Any) -> int:
        """Return how many of this pass's positions are steered. They are the last ones."""
        if not self.answer_only:
            return positions
        call = GENERATING.get()
        in_answer = call.answer_positions(positions, cache) if call else self._lone.answer_positions
        return min(positions, in_answer)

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
    """Return the open `apply` blocks of this thread or task. With `model`, return only those that steer it."""
    scopes = [scope for scope in current_scopes() if isinstance(scope, Steering)]
    return [scope for scope in scopes if model is None or scope.blocks in model.modules()]


def is_steering_hook(hook: Any) -> bool:
    method = getattr(hook, "func", hook)  # It may be a `partial`.
    return isinstance(getattr(method, "__self__", None), Steering)


def _mark(cache: Any, new: int, signatures: list[str | None]) -> None:
    """Note on the cache what steered it, or None if its positions were not all steered alike."""
    length = int(cache.get_seq_length())
    earlier_length = length - new
    earlier_signatures, marked_length = getattr(cache, MARK, ([], 0))
    is_alike = earlier_length <= 0 or (earlier_signatures == signatures and marked_length >= earlier_length)
    setattr(cache, MARK, (signatures if is_alike else None, length))


def _require_alike(cache: Any, steering: Sequence[Steering]) -> None:
    """A cache holds the prompt as it was steered then. `answer_only` needs it unsteered."""
    length = 0 if cache is None else int(cache.get_seq_length())
    if not length or not any(scope.signature for scope in steering):
        return
    signatures, marked_length = getattr(cache, MARK, ([], length))
    expected = [scope.signature for scope in steering if not scope.answer_only]
    if signatures != expected or marked_length < length:
        raise InputError(
            "This KV cache was filled under other steering than this block gives a prompt. Leave it out, or fill it "
            "inside the block, or with answer_only before the block."
        )


@contextmanager
def _watching_generate() -> Iterator[None]:
    """A forward pass cannot tell where the prompt ends, so `generate` is asked."""
    generate = transformers.GenerationMixin.generate
    start_batching = transformers.GenerationMixin.init_continuous_batching

    @wraps(generate)
    def watched(model: Any, *args: Any, **kwargs: Any) -> Any:
        steering = steering_here(model)
        if not steering:
            return generate(model, *args, **kwargs)
        call = GenerateCall(model, args, kwargs)
        if any(scope.answer_only for scope in steering):
            call.require_known_positions()
        if not GENERATING.get():  # or else it drafts for another call, which checks each token
            _require_alike(call.cache, steering)
        with ExitStack() as held:
            # A streaming thread's answer stays steered to its end, even if the block ends first.
            for scope in steering:
                held.enter_context(scope.held)
            held.callback(GENERATING.reset, GENERATING.set(call))
            return generate(model, *args, **kwargs)

    @wraps(start_batching)
    def checked(model: Any, *args: Any, **kwargs: Any) -> Any:
        if any(scope.answer_only or scope.is_by_row for scope in steering_here(model)):
            raise InputError(
                "Continuous batching packs all prompts and answers into one row, so it takes neither answer_only nor "
                "a strength for each row. Use `generate` with another cache."
            )
        return start_batching(model, *args, **kwargs)

    with (
        replacing(transformers.GenerationMixin, "generate", watched),
        replacing(transformers.GenerationMixin, "init_continuous_batching", checked),
    ):
        yield


_GENERATE = SharedContext(_watching_generate)
