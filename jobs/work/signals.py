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
# A job script may name one more signal in STYLEVEC_STOPS_ON.
_NAMES = ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2", os.environ.get("STYLEVEC_STOPS_ON", ""))
SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]

Handler = Callable[[int, object], None]


class Stopped(Exception):
    """A signal stopped the work, which is saved. `args` holds the signal's number if this process received it."""

    is_logged = False  # whether the workers that this process started have logged the stop

    def __str__(self) -> str:
        return STOPPED_MESSAGE


@contextmanager
def handling(handler: Handler) -> Iterator[dict[int, Any]]:
    """Install the handler for the stop signals. Yield the previous handlers, which are restored on exit.

    Only the main thread gets signals. A handler that C code set is left alone, since it could not be restored.
    """
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [number for number in SIGNALS if is_main and signal.getsignal(number) is not None]
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield previous
    finally:
        for number, previous_handler in previous.items():
            signal.signal(number, previous_handler)


def _exit_at_once(number: int, frame: object) -> None:
    with suppress(OSError):  # Ctrl-C also ends the `tee` that reads the log
        os.write(2, f"\n{STOPPED_MESSAGE}\n".encode())
    os._exit(EXIT_STOPPED)  # an exception could be swallowed by an import, or wait for a download's threads


@contextmanager
def exiting_on_signal() -> Iterator[None]:
    """Make a signal end the command line's process at once.

    That is safe while nothing is unsaved, since every write is atomic.
    """
    with handling(_exit_at_once) as previous:
        try:
            yield
        except Stopped:
            previous.update(dict.fromkeys(previous, signal.SIG_IGN))  # a second signal must not change the exit status
            raise


def raising_on_signal() -> AbstractContextManager[object]:
    """Make a signal raise KeyboardInterrupt, for work that saves nothing and must delete its drafts."""
    return handling(signal.default_int_handler)  # type: ignore[arg-type]


@contextmanager
def noting_signals() -> Iterator[list[int]]:
    """Only append signals to the yielded list, for work that must save before it stops."""
    received: list[int] = []
    with handling(lambda number, _: received.append(number)):
        yield received


@contextmanager
def calling_own_handler() -> Iterator[None]:
    """Pass the signal to the calling program's handler once the work is saved, so Ctrl-C raises KeyboardInterrupt."""
    try:
        yield
    except Stopped as stop:
        for number in stop.args:
            handler = signal.getsignal(number)
            if callable(handler) and handler is not _exit_at_once:
                handler(number, None)
        raise
