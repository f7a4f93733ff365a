"""Limits each steering hook to the code inside its `with` block, and to the threads and tasks that start there.

torch keeps hooks on the model. Without this, two threads that share a model would each be steered by both vectors.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

_ENTERED: ContextVar[tuple["Scope", ...]] = ContextVar("stylevec_scopes", default=())
_LOCK = threading.RLock()


class Shared:
    """A context that is entered when its first user enters, and left when its last user leaves."""

    def __init__(self, change: Callable[[], AbstractContextManager[Any]]) -> None:
        self._change, self._undo, self.holders = change, ExitStack(), 0

    def __enter__(self) -> None:
        with _LOCK:
            if not self.holders:
                self._undo.enter_context(self._change())
            self.holders += 1

    def __exit__(self, *_: object) -> None:
        with _LOCK:
            self.holders -= 1
            if not self.holders:
                self._undo.close()


class Scope:
    """`change` registers hooks, which act only if `is_current`. Entering `held` keeps them on after the block ends."""

    def __init__(self, change: Callable[[], AbstractContextManager[Any]]) -> None:
        self.held = Shared(partial(_with_the_process, change))

    @contextmanager
    def entered(self) -> Iterator[None]:
        with self.held:
            _ENTERED.set((*current_scopes(), self))
            try:
                yield
            finally:  # no token is used, since a generator may end its block in another thread than it began it
                _ENTERED.set(tuple(scope for scope in _ENTERED.get() if scope is not self))

    def is_current(self) -> bool:
        return self in _ENTERED.get()


def current_scopes() -> tuple[Scope, ...]:
    return tuple(scope for scope in _ENTERED.get() if scope.held.holders)


@contextmanager
def outside_all_scopes() -> Iterator[None]:
    """No open block's hooks act in here, and none warns of that."""
    with Scope(nullcontext).entered():
        token = _ENTERED.set(_ENTERED.get()[-1:])
        try:
            yield
        finally:
            _ENTERED.reset(token)


@contextmanager
def replacing(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of an object or a class, and then put back what was its own."""
    own = {key: old for key, old in vars(owner).items() if key == name}
    setattr(owner, name, value)
    try:
        yield
    finally:
        if vars(owner).get(name) is value:
            setattr(owner, name, own[name]) if own else delattr(owner, name)


@contextmanager
def _while_any_is_open() -> Iterator[None]:
    """Turns compiled code off, since it ignores new hooks, and hands the open scopes on to new threads."""
    start, submit = threading.Thread.start, ThreadPoolExecutor.submit

    def start_inside(thread: threading.Thread) -> None:
        if scopes := current_scopes():
            vars(thread)["run"] = partial(_within, scopes, thread.run)
        start(thread)

    def submit_inside(pool: ThreadPoolExecutor, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return submit(pool, _within, current_scopes(), partial(task, *args, **kwargs))

    with (
        torch.compiler.set_stance("force_eager"),
        replacing(threading.Thread, "start", start_inside),
        replacing(ThreadPoolExecutor, "submit", submit_inside),
    ):
        yield


@contextmanager
def _with_the_process(change: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    with _PROCESS, change():
        yield


def _within(scopes: tuple[Scope, ...], task: Callable[[], Any]) -> Any:
    token = _ENTERED.set(scopes)
    try:
        return task()
    finally:
        _ENTERED.reset(token)


_PROCESS = Shared(_while_any_is_open)
