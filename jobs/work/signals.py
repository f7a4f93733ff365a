"""Stopping on a signal with nothing lost."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

EXIT_BAD_INPUT = 2
EXIT_STOPPED = 75  # EX_TEMPFAIL
STOPPED_MESSAGE = "Stopped by a signal, with the work saved. The same command resumes it."
_NAMES = ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2", os.environ.get("STYLEVEC_STOPS_ON", ""))  # a job script's own
SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]

Handler = Callable[[int, object], None]


class Stopped(Exception):
    """A signal stopped the work, which is saved. `args` holds its number, if it was this process that got it."""

    is_logged = False  # by the workers that this process started

    def __str__(self) -> str:
        return STOPPED_MESSAGE


@contextmanager
def handling(handler: Handler) -> Iterator[dict[int, Any]]:
    """Yields the handlers to put back. Only the main thread gets signals, and C code's handlers cannot be put back."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [number for number in SIGNALS if is_main and signal.getsignal(number) is not None]
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield before
    finally:
        for number, old in before.items():
            signal.signal(number, old)


def _exit_at_once(number: int, frame: object) -> None:
    with suppress(OSError):  # Ctrl-C also ends the `tee` that reads the log
        os.write(2, f"\n{STOPPED_MESSAGE}\n".encode())
    os._exit(EXIT_STOPPED)  # an exception could be swallowed by an import, or wait for a download's threads


@contextmanager
def exiting_on_signal() -> Iterator[None]:
    """For the command line. Every write is atomic, so while nothing is unsaved the process can end on the spot."""
    with handling(_exit_at_once) as before:
        try:
            yield
        except Stopped:
            before.update(dict.fromkeys(before, signal.SIG_IGN))  # a second signal must not change the exit status
            raise


def raising_on_signal() -> AbstractContextManager[object]:
    """For work that saves nothing, and must clear its drafts away."""
    return handling(signal.default_int_handler)  # type: ignore[arg-type]


@contextmanager
def noting_signals() -> Iterator[list[int]]:
    """For work that must save first: signals only join the list."""
    received: list[int] = []
    with handling(lambda number, _: received.append(number)):
        yield received


@contextmanager
def calling_own_handler() -> Iterator[None]:
    """Once the work is saved, the calling program's handler gets the signal. So Ctrl-C is still KeyboardInterrupt."""
    try:
        yield
    except Stopped as stop:
        for number in stop.args:
            if callable(handler := signal.getsignal(number)) and handler is not _exit_at_once:
                handler(number, None)
        raise
