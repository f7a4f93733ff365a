"""How a setting is declared, checked, and written back as a command line."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any, ClassVar, Self

from steering.errors import InputError


@dataclass(frozen=True)
class Flag:
    """A flag says how a setting is parsed and shown.

    A value from TOML or Python is first turned into the text that one would type, so it is checked like a flag's.
    """

    parse: Callable[[str], Any] | None  # None for a switch
    metavar: str | None
    help: str
    separator: str | None = None  # joins a list into one word, as in 17,18,19
    many: bool = False  # takes several words
    repeats: bool = False  # may be given again, which adds to its words
    if_repeated: str | None = None  # why the flag is refused when it is given twice
    positional: bool = False
    optional: bool = False  # for a positional one
    in_files: bool = True  # False where a settings file's key of this name is meant for other commands
    keeps: Callable[[object], bool] = lambda _: False  # true of a value that is not parsed, such as a DataFrame

    def checked(self, value: Any) -> Any:
        if self.parse is None:
            if not isinstance(value, bool):
                raise ValueError(f"{value!r} is not true or false")
            return value
        if not self.many:
            return self.parse(self.text(value))
        if isinstance(value, Mapping) and not self.keeps(value):
            value = [f"{key}={self.text(item)}" for key, item in value.items()]
        items = value if _is_list(value) and not self.keeps(value) else [value]
        return tuple(item if self.keeps(item) else self.parse(self.text(item)) for item in items)

    def text(self, value: Any) -> str:
        if self.separator and _is_list(value):
            return self.separator.join(map(str, value))
        if isinstance(value, bool) or value is None or _is_list(value):
            raise ValueError(f"{value!r} is not a text or a number")
        return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def setting(
    parse: Callable[[str], Any] | None, metavar: str | None, help: str, default: Any = None, **form: Any
) -> Any:
    return field(default=default, metadata={"flag": Flag(parse, metavar, help, **form)})


def flag_name(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")  # `from_` is --from


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is the flag of the same name. None stands for a flag that was left out."""

    command: ClassVar[str] = "stylevec"

    def __post_init__(self) -> None:
        for spec in fields(self):
            value = getattr(self, spec.name)
            if value is not None:
                try:
                    value = spec.metadata["flag"].checked(value)
                except ValueError as error:
                    raise InputError(f"There is a bad value for {spec.name}: {error}.") from None
            object.__setattr__(self, spec.name, spec.default if _is_left_out(value) else value)

    @classmethod
    def flags(cls) -> dict[str, Flag]:
        return {spec.name: spec.metadata["flag"] for spec in fields(cls)}

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        values = {"from_" if name == "from" else name: value for name, value in values.items()}
        flags = cls.flags()
        for name in values:
            if name not in flags:
                close_names = get_close_matches(name, flags, 1)
                suggestion = f" Did you mean {close_names[0]}?" if close_names else ""
                raise InputError(f"{cls.command} has no setting {name!r}.{suggestion}")
        return cls(**values)

    @classmethod
    def resolve_arguments(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Return the settings that a command's own words stand for. These win over a settings file's."""
        return given

    def as_typed(self) -> dict[str, Any]:
        """Return the flags that were given, each as its word or its list of words, or as True for a switch."""
        typed: dict[str, Any] = {}
        for name, flag in self.flags().items():
            value = getattr(self, name)
            if _is_left_out(value) or name == "data":
                continue
            if flag.many:
                typed[name] = [flag.text(item) for item in value]
            else:
                typed[name] = flag.text(value) if flag.parse else True
        return typed

    def command_line(self) -> list[list[str]]:
        """Return the words that give these settings: the command with its arguments, and then a list for each flag."""
        command = [self.command]
        flag_lines = []
        escaped_arguments = []
        for spec in fields(self):
            value = getattr(self, spec.name)
            if value == spec.default:
                continue
            flag = spec.metadata["flag"]
            name = flag_name(spec.name)
            items = value if flag.many else [value]
            words = [flag.text(item) for item in items] if flag.parse else []
            looks_like_a_flag = any(word.startswith("-") for word in words)
            if flag.positional and looks_like_a_flag:
                escaped_arguments.append(["--", *words])
            elif flag.positional:
                command += words
            elif looks_like_a_flag and not flag.many:
                flag_lines.append([f"{name}={words[0]}"])
            else:
                words = [f"./{word}" if word.startswith("-") else word for word in words]
                flag_lines.append([name, *words])
        return [command, *flag_lines, *escaped_arguments]


def _is_left_out(value: object) -> bool:
    return value is None or value is False or value == ()


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0
