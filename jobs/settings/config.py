"""`--config FILE.toml`: settings kept in a file. Flags and keywords win over it."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from jobs.settings.base import Flag, Settings
from jobs.settings.commands import STAGE_SETTINGS, RunSettings
from steering.errors import InputError
from steering.text_files import read_text

S = TypeVar("S", bound=Settings)

# Of the commands that read no such file. A file may name them, to no effect.
OTHER_FLAGS = """
    account array config dry_run folder gguf gpus gpus_per_node gres help json jsonl label max_requeues mem
    nodes ntasks ntasks_per_node output partition prompt repetition_penalty run setup signal source strength temperature
    time top_k top_p
""".split()  # noqa: SIM905


def settings_from(kind: type[S], config: str | Path | None = None, **given: Any) -> S:
    if isinstance(data := given.get("data"), list | tuple) and not data:  # it must not stand for the bundled sample
        raise InputError("The list of data is empty. Give files or (text, label) pairs, or leave it out.")
    given = {name: value for name, value in given.items() if value is not None or name not in kind.flags()}
    return kind.of(without_skipped_stages(read_config(Path(config).expanduser(), kind) | given) if config else given)


def read_config(path: Path, kind: type[Settings]) -> dict[str, Any]:
    """The file's checked values for this kind of settings. Other commands' keys are ignored, so one file serves all."""
    flags, found = kind.flags(), {}
    for key, value in read_table(path).items():
        name = key.replace("-", "_")
        if name in flags and flags[name].in_files:
            found[name] = checked_value(path, key, flags[name], value)
        elif name not in (*RunSettings.flags(), *OTHER_FLAGS, "grid"):
            raise InputError(f"{path} sets {key!r}, which is no flag. `stylevec run --help` lists the names.")
    return found


def read_table(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not TOML: {error}. Write one `flag = value` a line, with straight quotes around a text. "
            "A path with backslashes needs single quotes."
        ) from error


def checked_value(path: Path, key: str, flag: Flag, value: Any) -> Any:
    try:
        return flag.checked(value)
    except ValueError as error:
        raise InputError(f"{path} has a bad value for {key}: {error}.") from error


def without_skipped_stages(values: Mapping[str, Any]) -> dict[str, Any]:
    """One file serves every command, so its settings for a stage that --methods leaves out are no mistake."""
    methods = values.get("methods") or RunSettings.methods
    skipped = [name for stage, names in STAGE_SETTINGS.items() if stage.value not in methods for name in names]
    return {name: value for name, value in values.items() if name not in skipped}
