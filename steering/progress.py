"""Progress bars whose time left can be believed, and the count of a model's work that some of them show."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")

# The unit of work is one token's forward pass in a large batch. These are what other things cost in it, on a CPU.
WRITTEN_TOKEN = 1.9  # with its share of reading the prompt
SCORED_TOKEN = 1.25  # likewise
FITTED_TOKEN = 2.3  # forward and backward

LOG_FILE_SECONDS = 30  # between the lines that a bar writes to a file
# A time left is shown once enough is done, or once the wait for the first results no longer decides the pace.
ENOUGH_DONE = 0.15  # of the work
SHORT_WAIT = 0.15  # of the time so far
LEAST_SHARE_LEFT = 0.03  # of an estimated total that the work has reached


class ProgressBar(tqdm):
    """A bar that shows no time left until its pace is known. With a `unit`, it shows its count too.

    A bar that does not stay is erased when it ends, and writes nothing to a log file if it ends soon.
    """

    def __init__(
        self,
        title: str,
        total: float,
        unit: str = "",
        *,
        initial: float = 0,
        stays: bool = False,
        disable: bool = False,
    ) -> None:
        self._first_result_seconds: float | None = None
        pause = 0.2 if sys.stderr.isatty() else LOG_FILE_SECONDS
        switches = {"disable": True} if disable else {}  # False would override TQDM_DISABLE
        super().__init__(
            desc=title,
            total=total,
            unit=unit,
            initial=initial,
            bar_format="{percentage:3.0f}%|{bar:20}| {desc}{count}{time_left}",
            leave=stays,
            delay=0 if stays else pause,
            mininterval=pause,
            maxinterval=float("inf"),
            miniters=0,
            **switches,
        )

    def update(self, n: float = 1) -> None:
        if n and not self.disable and self._first_result_seconds is None:
            self._first_result_seconds = super().format_dict["elapsed"]
        super().update(n)

    @property
    def format_dict(self) -> dict[str, Any]:
        values = super().format_dict
        count = f", {self.n:,}/{self.total:,} {self.unit}" if self.unit else ""
        return {**values, "count": count, "time_left": self._time_left(values["elapsed"])}

    def _time_left(self, elapsed: float) -> str:
        done = self.n - self.initial
        left = self.total - self.n
        if self._first_result_seconds is None or done <= 0 or left <= 0:
            return ""
        is_settled = done >= ENOUGH_DONE * (done + left) or self._first_result_seconds <= SHORT_WAIT * elapsed
        return f", {duration(elapsed * left / done)} left" if is_settled else ""


def shown(items: Sequence[T], title: str, unit: str) -> Iterator[T]:
    """Yield the items, with a bar that counts them."""
    with ProgressBar(title, len(items), unit) as bar:
        for item in items:
            yield item
            bar.update()


class WorkMeter:
    """Counts the work of the decoders and fitters that it is given to, so that one bar can span them all."""

    def __init__(self) -> None:
        self.done = 0.0
        self.seconds = 0.0  # from the first work that was counted to the last
        self._began: float | None = None
        self._bar: ProgressBar | None = None

    def add(self, work: float) -> None:
        self._began = self._began or time.monotonic()
        self.seconds = time.monotonic() - self._began
        self.done += work
        bar = self._bar
        if bar is not None:
            bar.total = max(bar.total, (bar.n + work) / (1 - LEAST_SHARE_LEFT))
            bar.update(work)

    @contextmanager
    def showing(self, title: str, expected_work: float) -> Iterator[None]:
        with ProgressBar(title, max(1, expected_work)) as bar:
            self._bar = bar
            try:
                yield
            finally:
                self._bar = None


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
