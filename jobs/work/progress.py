"""One progress bar for the whole run, whichever workers do the work."""

import sys
import time
from collections.abc import Callable

import numpy as np
from tqdm import tqdm

from jobs.run.tally import Tally


class Progress:
    """The bar counts tokens, not sentences: short sentences go first, and would promise too early an end."""

    def __init__(self, tally: Callable[[], Tally], *, shows_kept: bool, is_shown: bool) -> None:
        self._tally, self._shows_kept, self._is_shown = tally, shows_kept, is_shown
        self._stored = tally() if is_shown else Tally()
        # Both are sentences done, sentences kept and tokens: this worker's, and all others that are stored.
        self.own, self._others = np.zeros(3, int), _figures(self._stored)
        self._began = time.monotonic()
        self._bar = tqdm(
            total=self._stored.total_tokens,
            initial=self._stored.done_tokens,
            desc=self._description(),
            bar_format="{percentage:3.0f}%|{bar:20}| {desc}, {remaining} left",
            mininterval=0.2 if sys.stderr.isatty() else 30,  # a log file needs few lines
            maxinterval=float("inf"),
            miniters=0,
            smoothing=0,
            disable=not is_shown,
        )

    def advance(self, done: int, kept: int, tokens: int) -> None:
        """Count this worker's newest results."""
        self.own = self.own + np.array([done, kept, tokens])
        self._draw()

    def recount(self, saved: np.ndarray) -> None:
        """Take in what the other workers have saved. `saved` is `own` as it stood at this worker's last save."""
        if self._is_shown:
            self._others = _figures(self._tally()) - saved

    def close(self) -> None:
        self._draw()
        self._bar.close()

    def _draw(self) -> None:
        self._bar.set_description_str(self._description(), refresh=False)
        self._bar.update(int((self.own + self._others)[2]) - self._bar.n)

    def _description(self) -> str:
        done, kept, _ = (self.own + self._others).tolist()
        rate = (done - self._stored.done) / max(time.monotonic() - self._began, 1e-9)
        kept_text = f", {kept:,} kept" if self._shows_kept else ""
        return f"{done:,}/{self._stored.total:,} sentences{kept_text}, {rate:.1f}/s"


def _figures(tally: Tally) -> np.ndarray:
    return np.array([tally.done, tally.kept, tally.done_tokens])
