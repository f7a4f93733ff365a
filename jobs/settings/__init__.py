"""Frozen settings, checked when they are built. Flags, TOML files and Python's keywords all make these."""

from jobs.settings.base import Settings
from jobs.settings.commands import (
    ActivationSettings,
    AggregateSettings,
    CompareSettings,
    JobSettings,
    RefineSettings,
    RunSettings,
    SentenceStage,
    StatusSettings,
    TeacherSettings,
    TrainSettings,
    WorkerSettings,
)
from jobs.settings.groups import (
    DEFAULT_MODEL,
    AnswerSettings,
    ComparisonSettings,
    DeviceSettings,
    ModelSettings,
    PromptSettings,
    SampleSettings,
)

__all__ = [
    "DEFAULT_MODEL",
    "ActivationSettings",
    "AggregateSettings",
    "AnswerSettings",
    "CompareSettings",
    "ComparisonSettings",
    "DeviceSettings",
    "JobSettings",
    "ModelSettings",
    "PromptSettings",
    "RefineSettings",
    "RunSettings",
    "SampleSettings",
    "SentenceStage",
    "Settings",
    "StatusSettings",
    "TeacherSettings",
    "TrainSettings",
    "WorkerSettings",
]
