"""Writing files while an accelerator goes on with the next step."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

Write = Callable[[], object]


def writes_in_background(device: torch.device) -> bool:
    """A CPU has no idle core for it."""
    return device.type != "cpu"


class Writer:
    """Writes happen in order, one lot at a time. A lot's error is raised by the next call."""

    def __init__(self, device: torch.device) -> None:
        self._thread = ThreadPoolExecutor(1, "stylevec-writer") if writes_in_background(device) else None
        self._pending: Future[None] | None = None

    def write(self, lot: Sequence[Write]) -> None:
        """Waits for the lot before, so that a slow disk cannot fill the memory."""
        self._wait()
        if self._thread:
            self._pending = self._thread.submit(_in_order, lot)
        else:
            _in_order(lot)

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown()
        self._wait()

    def _wait(self) -> None:
        if self._pending:
            self._pending.result()


def _in_order(lot: Sequence[Write]) -> None:
    for write in lot:
        write()
