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


class SharedContext:
    """A context that is entered when its first user enters, and left when its last user leaves."""

    def __init__(self, change: Callable[[], AbstractContextManager[Any]]) -> None:
        self._change = change
        self._undo = ExitStack()
        self.holders = 0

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
    """The code in which some hooks act.

    `change` registers the hooks, which must act only if `is_current`. Entering `held` keeps them registered after the
    block ends.
    """

    def __init__(self, change: Callable[[], AbstractContextManager[Any]]) -> None:
        self.held = SharedContext(partial(_with_process_wide_changes, change))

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
    """Run a block in which the hooks of the open scopes do not act, and do not warn about that."""
    with Scope(nullcontext).entered():
        token = _ENTERED.set(_ENTERED.get()[-1:])
        try:
            yield
        finally:
            _ENTERED.reset(token)


@contextmanager
def replacing(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of an object or a class, and restore it afterwards. An inherited one is inherited again."""
    was_set = name in vars(owner)
    original = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        is_still_ours = vars(owner).get(name) is value
        if is_still_ours and was_set:
            setattr(owner, name, original)
        elif is_still_ours:
            delattr(owner, name)


@contextmanager
def _process_wide_changes() -> Iterator[None]:
    """Turn compiled code off, since it ignores new hooks, and hand the open scopes on to new threads."""
    start = threading.Thread.start
    submit = ThreadPoolExecutor.submit

    def start_inside(thread: threading.Thread) -> None:
        scopes = current_scopes()
        if scopes:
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
def _with_process_wide_changes(change: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    with _PROCESS_WIDE, change():
        yield


def _within(scopes: tuple[Scope, ...], task: Callable[[], Any]) -> Any:
    token = _ENTERED.set(scopes)
    try:
        return task()
    finally:
        _ENTERED.reset(token)


_PROCESS_WIDE = SharedContext(_process_wide_changes)  # entered while any scope is held
