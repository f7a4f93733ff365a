"""Loading a model for a command."""

import sys
from argparse import Namespace

from transformers.utils import logging as transformers_logging

from steering.model.language_model import LanguageModel
from steering.model.loading import load


def load_model(args: Namespace, name: str, revision: str | None, dtype: str | None) -> LanguageModel:
    """On the device that the flags name."""
    if not sys.stderr.isatty():
        transformers_logging.disable_progress_bar()
    return load(
        name,
        revision=revision,
        dtype=dtype,
        device=args.device,
        device_map=args.device_map,
        trust_remote_code=args.trust_remote_code,
    )
