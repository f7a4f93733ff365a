"""The settings of each command that works on a run. Each settings class's docstring is its heading in --help."""

import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from jobs.corpus import is_in_memory
from jobs.settings import values
from jobs.settings.base import Settings, flag_name, setting
from jobs.settings.groups import (
    BASELINES,
    ON_REQUEST,
    AnswerSettings,
    ComparisonSettings,
    DeviceSettings,
    ModelSettings,
    SampleSettings,
    TrackingSettings,
)
from steering.errors import InputError
from trainer.recipes import RECIPES


class SentenceStage(Enum):
    """A stage that stores a vector for each sentence. Its value is its name in --methods."""

    TRAINING = "trained"
    RECORDING = "activation"


def stages_for(methods: Collection[str]) -> list[SentenceStage]:
    """Return the stages that --methods needs, which is both unless it names only one."""
    if set(methods) & set(ON_REQUEST):
        methods = [*methods, SentenceStage.RECORDING.value]
    named = [stage for stage in SentenceStage if stage.value in methods]
    if not named or "activation-matched" in methods:
        return list(SentenceStage)
    return named


def _requested_methods(text: str) -> tuple[str, ...]:
    return tuple(map(values.one_of(*ON_REQUEST), text.split(",")))


STAGE_SETTINGS = {
    SentenceStage.TRAINING: ("max_loss", "max_steps"),
    SentenceStage.RECORDING: ("pooling", "activation_limit"),
}


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(DeviceSettings):
    """workers"""

    workers: int | None = setting(values.positive_int, "N", "processes to start here (default: one for each GPU)")
    shard: tuple[int, int] | None = setting(values.shard, "I/N", "do only part I, from 0, of N", separator="/")


@dataclass(frozen=True, kw_only=True)
class JobSettings(TrackingSettings, WorkerSettings, ModelSettings, SampleSettings):
    """run"""

    out: Path = setting(values.path, "RUN", "the run's folder: new, empty, or a run to resume")
    describe: tuple[str, ...] = setting(
        values.request,
        "LABEL=TEXT",
        "in place of DATA: the model writes each class by following its description, and a neutral one without. "
        "LABEL=@FILE reads a long one, such as a system prompt",
        default=(),
        many=True,
        repeats=True,
    )
    layers: tuple[int, ...] | None = setting(
        values.layers, "N,N", "the blocks to steer, from 0 (default: three, at 60% of the depth)", separator=","
    )
    recipe: str | None = setting(values.one_of(*RECIPES), "{fast,paper}", "how to optimise (default: fast)")
    whole_texts: bool | None = setting(None, None, "do not cut long texts into sentences, which is far slower")
    batch_tokens: int | None = setting(values.positive_int, "N", "tokens in a batch (default: by device)")
    zero3: bool = setting(None, None, "shard the model among the workers, with DeepSpeed", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.out is None:
            raise InputError("Name the run's folder with --out RUN.")
        if self.device_map and (self.zero3 or (self.workers or 1) > 1):
            raise InputError("--device-map spreads the model in one process, and cannot go with --zero3 or --workers.")
        if self.describe and (self.data or self.max_chars or self.reading.given()):
            raise InputError("--describe has the model write the rows. Leave out DATA, its flags, and --max-chars.")
        if len({label.casefold() for label in self.descriptions}) < len(self.describe):
            raise InputError("--describe gives a label twice. Give each class one description.")

    @property
    def descriptions(self) -> dict[str, str]:
        """Return each class's description from --describe, sorted by label."""
        by_label = {}
        for assignment in self.describe:
            label, _, text = unicodedata.normalize("NFC", assignment).partition("=")
            by_label[label.strip()] = text.strip()
        if not all(label and text for label, text in by_label.items()):
            raise InputError('--describe takes a label and a description, as in "pirate=Answer like a pirate."')
        return dict(sorted(by_label.items()))

    @property
    def held_out_share(self) -> float:
        """A described style is judged without rows, so none are held out."""
        return 0.0 if self.describe and self.hold_out is None else super().held_out_share

    @property
    def folder(self) -> Path:
        return self.out

    @property
    def stages(self) -> list[SentenceStage]:
        return []


@dataclass(frozen=True, kw_only=True)
class TrainSettings(JobSettings):
    """training"""

    command = "train"
    max_loss: float | None = setting(values.positive_float, "X", "keep sentences with loss < X nats (default: 5)")
    max_steps: int | None = setting(values.positive_int, "N", "for one sentence (default: 100, or 400 for `paper`)")

    @property
    def stages(self) -> list[SentenceStage]:
        return [SentenceStage.TRAINING]


@dataclass(frozen=True, kw_only=True)
class ActivationSettings(JobSettings):
    """activations"""

    command = "activations"
    pooling: str | None = setting(
        values.one_of("last", "mean"), "{last,mean}", "a sentence's last token, or the mean of all (default: last)"
    )
    activation_limit: int | None = setting(values.positive_int, "N", "average N texts of the whole corpus")

    @property
    def stages(self) -> list[SentenceStage]:
        return [SentenceStage.RECORDING]


@dataclass(frozen=True, kw_only=True)
class TeacherSettings(AnswerSettings):
    """teachers"""

    teacher: str | None = setting(
        values.one_of("both", "corpus", "request"),
        "{both,corpus,request}",
        "what refining learns from: the run's rows, or the model asked for the style (default: both)",
    )


@dataclass(frozen=True, kw_only=True)
class RunSettings(TeacherSettings, ComparisonSettings, ActivationSettings, TrainSettings):
    """refining"""

    command = "run"
    refine: bool = setting(None, None, "refine the style vectors (default: on a chat model)", False)
    no_refine: bool = setting(None, None, "do not refine them", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.no_refine and (self.refine or self.teacher):
            raise InputError("--no-refine cannot go with --refine or --teacher. Leave one out.")
        if self.refine and self.zero3:
            raise InputError("A sharded model is not refined. Go on afterwards with `refine RUN --device-map auto`.")
        for stage, names in STAGE_SETTINGS.items():
            names_in_use = [name for name in names if getattr(self, name)]
            if names_in_use and stage not in self.stages:
                flag = flag_name(names_in_use[0])
                raise InputError(f"{flag} is for the {stage.value} method. Add that to --methods, or leave {flag} out.")

    @property
    def stages(self) -> list[SentenceStage]:
        return stages_for(self.methods or ())

    def wants_compared(self, method: str) -> bool:
        """Every vector that is made is compared. So is every baseline, unless --methods names some."""
        named_baselines = set(BASELINES) & set(self.methods or ())
        return method not in BASELINES or method in named_baselines or not named_baselines


@dataclass(frozen=True, kw_only=True)
class StatusSettings(Settings):
    """run"""

    command = "status"
    run: Path = setting(values.path, "RUN", "a run's folder", positional=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.run is None:
            raise InputError("Name a run's folder.")

    @property
    def folder(self) -> Path:
        return self.run


@dataclass(frozen=True, kw_only=True)
class OutsideSettings(Settings):
    """with no run"""

    out: Path | None = setting(values.path, "DIR", "check each --vector, and write the report there", in_files=False)
    examples: tuple[Any, ...] = setting(
        str,
        "DATA",
        "rows that show the vectors' styles, such as LABEL=FILE. Without them, --ask says what a style is",
        default=(),
        many=True,
        in_files=False,
        keeps=is_in_memory,
    )
    dtype: str | None = setting(values.dtype, "{fp32,bf16,fp16}", "the weights'", in_files=False)


@dataclass(frozen=True, kw_only=True)
class CompareSettings(OutsideSettings, TrackingSettings, WorkerSettings, ComparisonSettings):
    """run"""

    command = "compare"
    run: Path | None = setting(values.path, "RUN", "a run's folder", positional=True, optional=True)
    classes: str | None = setting(str, "A,B", "compare only these of the run's classes", separator=",", in_files=False)
    model: str | None = setting(
        values.model_name,
        "MODEL",
        "the run's model, if it has moved. With no run, the model to steer (default: the vectors')",
        in_files=False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.run is None and not (self.vector and self.out):
            raise InputError("Name a run's folder, or give --vector LABEL=FILE and --out DIR.")
        if self.run:
            misplaced = list(OutsideSettings.flags())
            use = "vectors with no run"
        else:
            misplaced = ["classes", "against", "pairs", "contrast", "track", "workers", "shard"]
            use = "a run"
        for name in misplaced:
            if getattr(self, name):
                raise InputError(f"{flag_name(name)} is for comparing {use}. Leave it out.")

    @property
    def folder(self) -> Path:
        folder = self.run or self.out
        assert folder
        return folder

    def for_job(self) -> JobSettings:
        """Return the settings of a job that opens the run and adds no sentence to it."""
        shared = {name: getattr(self, name) for name in (*WorkerSettings.flags(), "track", "model")}
        return JobSettings(out=self.folder, **shared)


@dataclass(frozen=True, kw_only=True)
class RefineSettings(TeacherSettings, JobSettings):
    """refining"""

    command = "refine"
    label: tuple[str, ...] = setting(
        values.label,
        "LABEL",
        "the classes to refine (default: all but a model-written neutral one)",
        (),
        many=True,
        repeats=True,
        in_files=False,
    )
    from_: str | None = setting(
        str, "METHOD", "the method whose vectors steer a corpus's teacher (default: trained, or else activation)"
    )
    prompts: tuple[Path, ...] = setting(
        values.path, "PATH", "files of prompts to train on (default: bundled)", (), many=True, in_files=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.zero3:
            raise InputError("A sharded model is not refined. Give --device-map auto in place of --zero3.")

    @classmethod
    def resolve_arguments(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Take a single argument with no --out as a run, and then ignore a settings file's keys for making a run."""
        data = given.get("data", ())
        arguments = data if isinstance(data, list | tuple) else [data]
        if "out" in given or "describe" in given or len(arguments) != 1:
            return given
        new_run_flags = JobSettings.flags().keys() - WorkerSettings.flags().keys()
        return dict.fromkeys(new_run_flags) | given | {"data": None, "out": arguments[0]}


@dataclass(frozen=True, kw_only=True)
class AggregateSettings(StatusSettings):
    """filter"""

    command = "aggregate"
    max_loss: float | None = setting(values.positive_float, "X", "keep sentences with loss < X from now on")
    methods: tuple[str, ...] | None = setting(
        _requested_methods, "M,M", f"also make {' or '.join(ON_REQUEST)} vectors", separator=",", in_files=False
    )
