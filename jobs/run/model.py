"""Loads a run's model, and checks that it is the one that began the run, wherever it has been moved."""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from transformers.utils import logging as transformers_logging

from jobs.run import upgrade
from jobs.run.manifest import Manifest
from jobs.settings import DeviceSettings
from steering.errors import InputError
from steering.model.fingerprint import model_fingerprint
from steering.model.language_model import LanguageModel
from steering.model.loading import cached_commit, explaining_load_errors, load


def load_model(settings: DeviceSettings, name: str, revision: str | None, dtype: str | None) -> LanguageModel:
    """Load a model on the device that the flags name."""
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


def fingerprint_of(name: str, revision: str | None) -> str | None:
    with explaining_load_errors(name, revision):
        return model_fingerprint(name, revision)


def located(manifest: Manifest, model_flag: str | None, revision: str | None = None) -> Manifest:
    """Return the manifest with the model's present name, which `--model` may give. A commit pins a hub model."""
    name = model_flag or manifest.model
    stored_fingerprint = manifest.model_fingerprint
    if name == manifest.model:
        if stored_fingerprint and Path(name).is_dir() and fingerprint_of(name, None) != stored_fingerprint:
            raise _changed(name)
        return manifest
    is_same_model = stored_fingerprint and fingerprint_of(name, revision) == stored_fingerprint
    if not is_same_model and not upgrade.may_be_moved_to(manifest, name):
        raise InputError(
            f"The run has --model {manifest.model}, which cannot change, but --model {name} was given, which does not "
            "have the same weights and tokenizer here. Leave the flag out to resume, or give another --out."
        )
    return replace(manifest, model=name, revision=cached_commit(name, revision), revision_name=revision)


def with_model_of(stored: Manifest, moved: Manifest) -> Manifest:
    return replace(stored, model=moved.model, revision=moved.revision, revision_name=moved.revision_name)


def require_present(manifest: Manifest) -> None:
    if Path(manifest.model).is_absolute() and not Path(manifest.model).exists():
        raise InputError(f"The run's model is no longer in {manifest.model}. Name its new folder with --model.")


def load_run_model(
    settings: DeviceSettings, manifest: Manifest, loader: Callable[..., LanguageModel] = load_model
) -> LanguageModel:
    require_present(manifest)
    lm = loader(settings, manifest.model, manifest.revision, manifest.dtype)
    if upgrade.has_changed(manifest, lm):
        raise _changed(manifest.model)
    pin_template(lm, manifest)
    return lm


def pin_template(lm: LanguageModel, manifest: Manifest) -> None:
    """Ensure that every prompt of a run is laid out by the same chat template, with the same date."""
    lm.date = manifest.date
    if manifest.chat_template and manifest.chat_template != lm.chat.digest:
        raise InputError(
            f"The chat template of {manifest.model} has changed since the run began, and the run's rows went through "
            "the earlier one. Restore it, or give another --out."
        )


def _changed(name: str) -> InputError:
    return InputError(
        f"The model in {name} has changed since the run began: its weights, config or tokenizer differ. "
        "Name a copy of the original with --model, or give another --out."
    )
