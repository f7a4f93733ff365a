"""A run goes on only with the model that began it, wherever that model now is."""

from dataclasses import replace
from pathlib import Path

import torch

from jobs.run.manifest import Manifest
from steering.errors import InputError
from steering.model import architecture
from steering.model.fingerprint import model_fingerprint
from steering.model.language_model import LanguageModel
from steering.model.loading import cached_commit, explained
from steering.model.start import residual_rms


def fingerprint_of(name: str, revision: str | None) -> str | None:
    with explained(name, revision):
        return model_fingerprint(name, revision)


def located(manifest: Manifest, given: str | None, revision: str | None = None) -> Manifest:
    """The manifest with the model's present name, which `--model` may give. A hub model is pinned by its commit."""
    name, own = given or manifest.model, manifest.model_fingerprint
    if name == manifest.model:
        if own and Path(name).is_dir() and fingerprint_of(name, None) != own:
            raise _changed(name)
        return manifest
    # Without a fingerprint, only a folder can take the place of one that has gone. `require_same_numbers` checks it.
    is_moved = Path(name).is_dir() and Path(manifest.model).is_absolute() and not Path(manifest.model).exists()
    if not (fingerprint_of(name, revision) == own if own else is_moved):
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


def require_same_numbers(lm: LanguageModel, manifest: Manifest) -> None:
    """For a run without a fingerprint: the model must give the residuals that were measured when the run began."""
    if manifest.model_fingerprint or not Path(manifest.model).is_dir():
        return
    fits = architecture.width(lm.model.config) == manifest.width and max(manifest.layers) < lm.depth
    tolerance = max(1e-3, 4 * torch.finfo(lm.model.dtype).eps)
    if not fits or not torch.allclose(
        torch.tensor(residual_rms(lm, manifest.layers)), torch.tensor(manifest.residual_rms), rtol=tolerance
    ):
        raise _changed(manifest.model)


def _changed(name: str) -> InputError:
    return InputError(
        f"The model in {name} has changed since the run began: its weights, config or tokenizer differ. "
        "Name a copy of the original with --model, or give another --out."
    )
