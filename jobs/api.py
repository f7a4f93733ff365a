"""The commands as functions. Each takes its command's flags as keywords: `max_chars=50` for `--max-chars 50`.

They log to the `jobs` logger, show progress on standard error, and raise `InputError` for bad input.
"""

import inspect
import os
from collections.abc import Callable, Iterator
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

import pyarrow as pa

from jobs.run import history
from jobs.run.folder import Run
from jobs.run.history import Command
from jobs.run.status import Status, status_of, warn_of_skipped
from jobs.run.vector_table import SENTENCE_COLUMNS, SentenceOutcome, VectorTable
from jobs.settings import (
    ActivationSettings,
    AggregateSettings,
    CompareSettings,
    JobSettings,
    RefineSettings,
    RunSettings,
    Settings,
    StatusSettings,
    TrainSettings,
)
from jobs.settings.config import settings_from
from jobs.settings.grid import grid_from
from jobs.work.grid import noting_failure, run_grid
from jobs.work.pipeline import states
from jobs.work.signals import Stopped, calling_own_handler
from steering.errors import InputError
from steering.files import explaining_file_errors

if TYPE_CHECKING:
    import pandas as pd

    from jobs.compare.comparison import Comparison
    from jobs.study.study import Study
    from steering import StyleVector

__all__ = [
    "InputError",
    "RunResult",
    "Status",
    "Stopped",
    "activations",
    "aggregate",
    "compare",
    "refine",
    "results",
    "run",
    "status",
    "train",
]

P = ParamSpec("P")
T = TypeVar("T")


class RunResult:
    """A run's folder, read on demand.

    Attributes:
        path: The folder.
        aggregated: Whether this call wrote the style vectors. Of several workers or shards, only one does.
        is_last: Whether this call ended the command's last stage. That too holds for only one.
        comparison: What `run` found, or None.
    """

    def __init__(self, run: Run, *, aggregated: bool, is_last: bool, comparison: "Comparison | None" = None) -> None:
        self.path = run.path
        self.aggregated = aggregated
        self.is_last = is_last
        self.comparison = comparison
        self._folder = run.path.absolute()  # a notebook may change its directory

    def __repr__(self) -> str:
        return f"RunResult({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self._folder)

    @property
    def status(self) -> Status:
        run = Run.open(self._folder)
        return status_of(run, states(run))

    @property
    def styles(self) -> dict[str, dict[str, "StyleVector"]]:
        """Return the style vectors, by method and then by label."""
        from jobs.run.styles import read_styles

        return read_styles(self._folder)

    @property
    def history(self) -> list[Command]:
        """Return each command that changed the run, with its versions, device and SLURM job."""
        return history.read(Run.open(self._folder))

    def sentences(self, *, vectors: bool = False) -> "pd.DataFrame":
        """Return a row for each of the run's sentences, in sample order, with `id`, `text`, `label` and `tokens`.

        If any row has them, there are also `prompt`, `pair`, `model_written`, `prompt_tokens`, and for a sentence of
        a long text the words `before` it. `influence` is a sentence's share of its class's style vector.
        A run that trains adds `loss`, `steps`, `exact` and `kept`. The first three are missing for a sentence not done.

        Args:
            vectors: Add each sentence's `activation` if the run records, and its `vector`, which is the activation
                again if the run does not train. Each is an fp32 array of [layer, hidden], and all are held in memory.
        """
        from jobs.run.influence import influences

        run = Run.open(self._folder)
        ids = run.selection["id"].to_pylist()
        outcomes = run.sentences.refresh()
        shares = influences(run)
        table = run.selection.append_column("influence", pa.array([shares.get(id_) for id_ in ids], pa.float64()))
        max_loss = run.manifest.loss_filter
        if max_loss:
            for name in SentenceOutcome._fields:
                values = [getattr(outcomes[id_], name) if id_ in outcomes else None for id_ in ids]
                table = table.append_column(name, pa.array(values, SENTENCE_COLUMNS.field(name).type))
        frame = table.to_pandas()
        if max_loss:
            frame["kept"] = frame["loss"] < max_loss
        if vectors and run.stages:
            frame["vector"] = _vectors_in(run.table(run.stages[0]), ids)
        if vectors and run.manifest.pooling:
            frame["activation"] = _vectors_in(run.activations, ids)
        return frame


def _vectors_in(table: VectorTable, ids: list[str]) -> list[Any]:
    stored = table.refresh()
    vectors = table.vectors(id_ for id_ in ids if id_ in stored)
    return [vectors.get(id_) for id_ in ids]


def _listed(value: Any) -> Any:
    """Turn an iterator into a list, since each run of a grid reads the keywords again."""
    return list(value) if isinstance(value, Iterator) else value


def _command(kind: type[Settings]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Give a function the commands' error handling, and its settings' names and help for `help()` and completion."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def command(*args: P.args, **kwargs: P.kwargs) -> T:
            keywords = {name: _listed(value) for name, value in kwargs.items()}
            with calling_own_handler(), explaining_file_errors():
                return function(*map(_listed, args), **keywords)

        vars(command)["__signature__"] = _signature_with_settings(function, kind)
        command.__doc__ = _docstring_with_settings(function, kind)
        return command

    return decorate


def _signature_with_settings(function: Callable[..., Any], kind: type[Settings]) -> inspect.Signature:
    """Return the function's signature with the settings' fields in the place of `**flags`."""
    signature = inspect.signature(function)
    parameters = {
        name: parameter for name, parameter in signature.parameters.items() if parameter.kind != parameter.VAR_KEYWORD
    }
    for name, parameter in inspect.signature(kind).parameters.items():
        parameters.setdefault(name, parameter)
    return signature.replace(parameters=list(parameters.values()))


def _docstring_with_settings(function: Callable[..., Any], kind: type[Settings]) -> str:
    lines = [inspect.getdoc(function) or "", "", "Args:"]
    lines += [f"    {name}: {flag.help}" for name, flag in kind.flags().items()]
    if "config" in inspect.signature(function).parameters:
        lines.append("    config: a TOML file of settings; the keywords win. With a [grid], the result is a list")
    return "\n".join(lines)


@_command(TrainSettings)
def train(data: Any = None, *, config: str | Path | None = None, **flags: Any) -> RunResult | list[RunResult]:
    """Train a vector for each sentence, filter them, and aggregate them into style vectors. The same call resumes.

    `data` may also be a pandas DataFrame, a `datasets.Dataset`, or a list of dicts, of (text, label) or of
    (text, label, prompt).
    """
    return _run_single_or_grid(TrainSettings, config, data=data, **flags)


@_command(ActivationSettings)
def activations(data: Any = None, *, config: str | Path | None = None, **flags: Any) -> RunResult | list[RunResult]:
    """Average the model's activations into style vectors. With no `data`, those of an existing run's sentences."""
    return _run_single_or_grid(ActivationSettings, config, data=data, **flags)


@_command(AggregateSettings)
def aggregate(run: str | os.PathLike[str], **flags: Any) -> RunResult:
    """Filter and aggregate a run's stored vectors again, with no model. The run may be unfinished."""
    from jobs.run import styles

    settings = AggregateSettings.of({"run": run, **flags})
    folder = Run.open(settings.run)
    snapshot_before = styles.snapshot(folder)
    if settings.max_loss:
        styles.set_filter(folder, settings.max_loss)
    if settings.methods:
        styles.add_methods(folder, settings.methods)
    folder = styles.aggregate(folder)
    if styles.snapshot(folder) != snapshot_before:
        history.record(folder, settings)
    return RunResult(folder, aggregated=True, is_last=True)


@_command(RefineSettings)
def refine(run: Any = None, *, config: str | Path | None = None, **flags: Any) -> RunResult:
    """Fit a `refined` vector to whole answers in each style. The same call resumes.

    With `out` it makes a run there, from `describe`, or from data in the place of `run`.
    """
    return _run_single(settings_from(RefineSettings, config, **{"data": run, **flags}))


@_command(CompareSettings)
def compare(
    run: str | os.PathLike[str] | None = None, *, config: str | Path | None = None, **flags: Any
) -> "Comparison | None":
    """Compare a run's style vectors, recommend a strength for each, and write the report. The same call resumes.

    With no `run`, it checks the files of `vector`, and writes the report in `out`. Of several workers or shards,
    only one gets the comparison.
    """
    from jobs.compare.outside import compare_files

    settings = settings_from(CompareSettings, config, run=run, **flags)
    if settings.run is None:
        return compare_files(settings)
    return _run_single(settings).comparison


@_command(RunSettings)
def run(data: Any = None, *, config: str | Path | None = None, **flags: Any) -> RunResult | list[RunResult]:
    """`train`, `activations`, on a chat model `refine`, and `compare`. The same call resumes."""
    return _run_single_or_grid(RunSettings, config, data=data, **flags)


@_command(StatusSettings)
def status(run: str | os.PathLike[str]) -> Status:
    """Return how far a run has come: its stages, counts by class, and the time left."""
    folder = Run.open(StatusSettings.of({"run": run}).run)
    warn_of_skipped(folder)
    return status_of(folder, states(folder))


@overload
def results(folder: str | os.PathLike[str], *, out: None = None) -> "pd.DataFrame": ...
@overload
def results(folder: str | os.PathLike[str], *, out: str | os.PathLike[str]) -> "Study": ...
def results(folder: str | os.PathLike[str], *, out: str | os.PathLike[str] | None = None) -> "pd.DataFrame | Study":
    """Return a row for each run, method and class, with a column for each setting that differs among the runs.

    Args:
        folder: A grid's `out`, or any folder with runs in it.
        out: Write a study there, with means over seeds, figures and a verdict, and return that.
    """
    from jobs.study.results import Runs

    with explaining_file_errors():
        runs = Runs(StatusSettings.of({"run": folder}).run)
        if out is None:
            return runs.table()
        from jobs.study.study import write_study

        return write_study(runs, StatusSettings.of({"run": out}).run)


def _run_single_or_grid(
    kind: type[JobSettings], config: str | Path | None, /, **flags: Any
) -> RunResult | list[RunResult]:
    cells = grid_from(kind, config, **flags)
    if cells:
        return run_grid(cells, _run_single)
    return _run_single(settings_from(kind, config, **flags))


def _run_single(settings: JobSettings | CompareSettings) -> RunResult:
    from jobs.work.running import run_job

    with noting_failure(settings):
        job = run_job(settings)
    return RunResult(job.run, aggregated=job.has_aggregated, is_last=job.is_last, comparison=job.comparison)
