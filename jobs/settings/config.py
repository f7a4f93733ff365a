"""`--config FILE.toml`: settings kept in a file. Flags and keywords win over it."""

import os
import tomllib
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, TypeVar

from jobs.settings.base import Flag, Settings, flag_name
from jobs.settings.commands import STAGE_SETTINGS, RunSettings, stages_for
from jobs.settings.values import with_home
from steering.errors import InputError
from steering.text_files import read_text

S = TypeVar("S", bound=Settings)

# The flags of the commands that read no settings file. A file may name them, to no effect.
OTHER_FLAGS = """
    account apptainer array checkpoint config dry_run examples file folder from gguf gpus gpus_per_node gres help json
    jsonl label lora max_requeues mem no_answer_only nodes ntasks ntasks_per_node output partition prompt
    html plot repetition_penalty run saved_steps setup share_request signal source strength temperature
    threshold time tokens top_k top_p
""".split()  # noqa: SIM905


def settings_from(kind: type[S], config: str | Path | None = None, **keywords: Any) -> S:
    for name in ("data", "prompts"):  # an empty list must not stand for the bundled ones
        value = keywords.get(name)
        if isinstance(value, list | tuple) and not value:
            raise InputError(f"The list of {name} is empty. Put something in it, or leave it out.")
    # An unknown name is kept even if its value is None, so that it is reported.
    keywords = {name: value for name, value in keywords.items() if value is not None or name not in kind.flags()}
    keywords = kind.resolve_arguments(keywords)
    if config is None:
        return kind.of(keywords)
    from_file = read_config(config_path(config), kind, keywords)
    return kind.of(without_skipped_stages(from_file | keywords))


def config_path(config: object) -> Path:
    if not isinstance(config, str | os.PathLike) or not config:
        raise InputError(f"There is a bad value for config: {config!r} is not a path.")
    return Path(with_home(os.fspath(config)))


def read_config(path: Path, kind: type[Settings], overridden: Container[str] = ()) -> dict[str, Any]:
    """Return the file's checked values for this kind of settings.

    Other commands' keys are ignored, so that one file serves all. The caller must override whatever a grid varies.
    """
    flags = {name: flag for name, flag in kind.flags().items() if flag.in_files}
    values = {}
    for key, value in read_table(path).items():
        name = "from_" if key == "from" else key.replace("-", "_")
        if name == "grid" and isinstance(value, dict):
            for grid_key in value:
                varied = grid_key.replace("-", "_")
                if varied in flags and varied not in overridden:
                    raise InputError(
                        f"The grid in {path} varies {varied}, so {kind.command} needs {flag_name(varied)}."
                    )
        elif name == "vector" and isinstance(value, str) and "=" not in value:
            continue  # this is meant for `generate`'s flag of that name
        elif name in flags:
            values[name] = checked_value(path, key, flags[name], value)
        elif name.rstrip("_") not in (*RunSettings.flags(), *OTHER_FLAGS, "grid"):
            raise InputError(f"{path} sets {key!r}, which is no flag. `stylevec run --help` lists the names.")
    return values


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
    """Drop the settings of the stages that --methods leaves out. They are no mistake in a file for all commands."""
    stages = stages_for(values.get("methods") or ())
    skipped: list[str] = []
    for stage, names in STAGE_SETTINGS.items():
        if stage not in stages:
            skipped += names
    return {name: value for name, value in values.items() if name not in skipped}
