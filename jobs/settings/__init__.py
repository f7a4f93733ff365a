"""Frozen settings, checked when they are built. Flags, TOML files and Python's keywords all make these."""

from jobs.settings.base import Settings
from jobs.settings.commands import (
    ActivationSettings,
    AggregateSettings,
    CompareSettings,
    JobSettings,
    RunSettings,
    Stage,
    StatusSettings,
    TrainSettings,
)
from jobs.settings.groups import (
    DEFAULT_MODEL,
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
    "CompareSettings",
    "ComparisonSettings",
    "DeviceSettings",
    "JobSettings",
    "ModelSettings",
    "PromptSettings",
    "RunSettings",
    "SampleSettings",
    "Settings",
    "Stage",
    "StatusSettings",
    "TrainSettings",
]
