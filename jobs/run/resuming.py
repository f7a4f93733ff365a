"""What a flag may do to an existing run: nothing, extend it, or be refused."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jobs.run.manifest import Manifest
from jobs.settings import JobSettings
from steering.errors import InputError

FIXED = ("model", "layers", "recipe", "dtype", "seed", "max_chars")
FIXED_ONCE_SET = ("max_loss", "pooling")
GROWING = ("limit", "max_steps", "activation_limit")
NAMES = (*FIXED, *FIXED_ONCE_SET, *GROWING, "revision")


def reconciled(manifest: Manifest, settings: JobSettings, available: Callable[[], int]) -> Manifest:
    """The run's settings with the flags' extensions. `available` counts the sentences that no limit would take."""
    changes: dict[str, Any] = {}
    for name in NAMES:
        given: Any = getattr(settings, name, None)
        given, own = list(given) if isinstance(given, tuple) else given, getattr(manifest, name)
        if given is None or given == own:
            continue
        if name == "revision" and given == (manifest.revision_name or "main"):
            continue
        if name == "limit" and (own is None or own > given) and given >= available():
            continue  # the same sentences
        is_unset = own is None and name in (*FIXED_ONCE_SET, "max_steps", "activation_limit")
        if not is_unset and not (name in GROWING and own is not None and given > own):
            raise InputError(_refusal(name, own, given))
        changes[name] = given
    return replace(manifest, **changes)


def merged(stored: Manifest, own: Manifest) -> Manifest:
    """The stored settings with a job's extensions. Of two jobs' extensions, the larger stays."""
    changes: dict[str, Any] = {"loss_filter": stored.loss_filter or own.loss_filter}
    for name in (*FIXED_ONCE_SET, *GROWING):
        values = [value for value in (getattr(stored, name), getattr(own, name)) if value is not None]
        if name in FIXED_ONCE_SET and len(set(values)) > 1:
            raise InputError(_refusal(name, *values))
        changes[name] = None if name == "limit" and len(values) < 2 else max(values, default=None)
    return replace(stored, **changes)


def _refusal(name: str, own: Any, given: Any) -> str:
    flag = "--" + name.replace("_", "-")
    has = f"no {flag}" if own is None else f"{flag} {_typed(own)}"
    rule = "can only grow" if name in GROWING else "cannot change"
    cure = "Leave the flag out to resume, or give another --out."
    if name == "max_loss":
        cure += " To change the filter alone, use `stylevec aggregate RUN --max-loss X`."
    return f"The run has {has}, which {rule}, but {flag} {_typed(given)} was given. {cure}"


def _typed(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
