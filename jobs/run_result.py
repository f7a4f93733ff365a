"""The run that `jobs.api` returns."""

from typing import TYPE_CHECKING

from jobs.run.folder import Run
from jobs.run.status import Status, status_of

if TYPE_CHECKING:
    import pandas as pd

    from jobs.report.comparison import Comparison
    from steering import StyleVector


class RunResult:
    """A run's folder, read on demand.

    Attributes:
        path: The folder.
        aggregated: Whether this call wrote the style vectors. Of several workers or shards, only the last does.
        comparison: What `run` found, or None.
    """

    def __init__(self, run: Run, aggregated: bool, comparison: "Comparison | None" = None) -> None:
        self.path, self.aggregated, self.comparison = run.path, aggregated, comparison
        self._folder = run.path.absolute()  # a notebook may change its directory

    def __repr__(self) -> str:
        return f"RunResult({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self._folder)

    @property
    def status(self) -> Status:
        return status_of(Run.open(self._folder))

    @property
    def styles(self) -> dict[str, dict[str, "StyleVector"]]:
        """The style vectors, by method and then by label."""
        from jobs.run.styles import read_styles

        return read_styles(self._folder)

    def sentences(self, *, vectors: bool = False) -> "pd.DataFrame":
        """A row for each of the run's sentences, in sample order, with `id`, `text`, `label` and `tokens`.

        If any row has them, there are also `prompt`, `pair`, `model_written` and `prompt_tokens`.
        A run that trains adds `loss`, `steps`, `exact` and `kept`. The first three are missing for a sentence not done.

        Args:
            vectors: Add each sentence vector as `vector`, an fp32 array of [layer, hidden]. All are held in memory.
        """
        from jobs.run.tables import sentence_frame

        return sentence_frame(Run.open(self._folder), vectors=vectors)
