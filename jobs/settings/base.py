"""How a setting is declared, checked, and written back as a command line."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any, ClassVar, Self

from steering.errors import InputError


@dataclass(frozen=True)
class Flag:
    """A value from TOML or Python is read as the text that one would type, so all three ways check it alike."""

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
    keeps: Callable[[object], bool] = lambda _: False  # tells the values that have no text, such as a DataFrame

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
        for own in fields(self):
            if (value := getattr(self, own.name)) is not None:
                try:
                    value = own.metadata["flag"].checked(value)
                except ValueError as error:
                    raise InputError(f"There is a bad value for {own.name}: {error}.") from None
            is_left_out = value is None or value is False or value == ()
            object.__setattr__(self, own.name, own.default if is_left_out else value)

    @classmethod
    def flags(cls) -> dict[str, Flag]:
        return {own.name: own.metadata["flag"] for own in fields(cls)}

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        values = {"from_" if name == "from" else name: value for name, value in values.items()}
        for name in values.keys() - cls.flags().keys():
            close = "".join(f" Did you mean {other}?" for other in get_close_matches(name, cls.flags(), 1))
            raise InputError(f"{cls.command} has no setting {name!r}.{close}")
        return cls(**values)

    @classmethod
    def as_meant(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Return the settings that a command's own words stand for. These win over a settings file's."""
        return given

    def as_typed(self) -> dict[str, Any]:
        """Return the flags that were given, each as its word or its list of words, or as True for a switch."""
        typed: dict[str, Any] = {}
        for name, flag in self.flags().items():
            value = getattr(self, name)
            if value is None or value is False or value == () or name == "data":
                continue
            if flag.many:
                typed[name] = [flag.text(item) for item in value]
            else:
                typed[name] = flag.text(value) if flag.parse else True
        return typed

    def command_line(self) -> list[list[str]]:
        """The words that give these settings: the command with its arguments, and then a list for each flag."""
        lines, last = [[self.command]], []
        for own in fields(self):
            flag, value, name = own.metadata["flag"], getattr(self, own.name), flag_name(own.name)
            if value == own.default:
                continue
            words = [flag.text(item) for item in (value if flag.many else [value])] if flag.parse else []
            is_like_a_flag = any(word.startswith("-") for word in words)
            if flag.positional and is_like_a_flag:
                last.append(["--", *words])
            elif flag.positional:
                lines[0] += words
            elif is_like_a_flag and not flag.many:
                lines.append([f"{name}={words[0]}"])
            else:
                lines.append([name, *(f"./{word}" if word.startswith("-") else word for word in words)])
        return lines + last


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0
