"""`--config FILE.toml`: flags kept in a file. The command line wins over it."""

import tomllib
from argparse import Action, ArgumentParser, ArgumentTypeError
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from steering.errors import InputError


def apply_config(path: Path, command: ArgumentParser, all_commands: Iterable[ArgumentParser]) -> None:
    """Make the file's values the command's defaults. Other commands' keys are passed over, so one file serves all."""
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not TOML: {error}. Write one `flag = value` a line.") from error
    own = _flags(command)
    known = {name for other in all_commands for name in _flags(other)}
    for key, value in values.items():
        name = key.replace("_", "-")
        if name not in known:
            raise InputError(f"{path} sets {key!r}, which is no flag. See `{command.prog} --help` for the names.")
        if name in own:
            try:
                command.set_defaults(**{own[name].dest: _converted(own[name], value)})
            except (ArgumentTypeError, ValueError) as error:
                raise InputError(f"{path} has a bad value for {key}: {error}.") from error


def _flags(command: ArgumentParser) -> dict[str, Action]:
    names = ((action.option_strings or [action.dest])[-1].removeprefix("--") for action in command._actions)
    return dict(zip(names, command._actions, strict=True))


def _converted(action: Action, value: Any) -> Any:
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise ValueError(f"{value!r} is not true or false")
        return value or action.default
    words = [str(item) for item in (value if isinstance(value, list) else [value])]
    if action.nargs in ("*", "+"):
        return [_typed(action, word) for word in words]
    return _typed(action, ",".join(words))


def _typed(action: Action, word: str) -> Any:
    value = action.type(word) if callable(action.type) else word
    if action.choices and value not in action.choices:
        raise ValueError(f"{word!r} is not one of {', '.join(action.choices)}")
    return value
