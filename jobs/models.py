"""Loading a model for a command."""

import sys

from transformers.utils import logging as transformers_logging

from jobs.settings import DeviceSettings
from steering.model.language_model import LanguageModel
from steering.model.loading import load


def load_model(settings: DeviceSettings, name: str, revision: str | None, dtype: str | None) -> LanguageModel:
    """On the device that the flags name."""
    if not sys.stderr.isatty():
        transformers_logging.disable_progress_bar()
    return load(
        name,
        revision=revision,
        dtype=dtype,
        device=settings.device,
        device_map=settings.device_map,
        trust_remote_code=settings.trust_remote_code,
    )
