"""Turns a class of settings into command-line flags."""

import inspect
import logging
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import Any, TypeVar

from jobs.settings.base import Flag, Settings, flag_name
from steering.errors import InputError

log = logging.getLogger(__name__)

T = TypeVar("T")


class _StoreGiven(Action):
    """Collects what was typed in `args.given`, apart from the defaults, so that it can win over --config.

    `const` holds the advice for a flag that must not be repeated.
    """

    def __call__(self, parser: ArgumentParser, namespace: Namespace, value: Any, option: str | None = None) -> None:
        if not option and not value:  # argparse also calls this for a positional that was left out
            return
        is_switch = self.nargs == 0
        earlier_value = namespace.given.get(self.dest, value)
        if option and not is_switch and earlier_value != value:
            if self.const:
                raise InputError(f"{option} is given twice, and takes one value. {self.const}")
            log.warning("%s is given more than once, and only the last counts.", option)
        namespace.given = {**namespace.given, self.dest: True if is_switch else value}


class _ExtendGiven(Action):
    """Collects all values of a flag that may be repeated in `args.given`."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, value: Any, option: str | None = None) -> None:
        earlier_values = namespace.given.get(self.dest, ())
        namespace.given = {**namespace.given, self.dest: [*earlier_values, *value]}


def add_flags(parser: ArgumentParser, kind: type[Settings], *, config: bool = False) -> None:
    """Add a flag for each setting of `kind`. Each class that `kind` inherits from is a group in --help."""
    parser.set_defaults(given={})
    if config:
        parser.add_argument("--config", action=_StoreGiven, metavar="FILE.toml", help="read flags from a file")
    flags = kind.flags()
    for settings_class in reversed(kind.__mro__):
        group = parser.add_argument_group(settings_class.__doc__)
        for name in inspect.get_annotations(settings_class):
            if name not in flags:
                continue
            flag = flags[name]
            options = _argument_options(flag)
            if flag.positional:
                parser.add_argument(name, **options)
            else:
                default = getattr(kind, name)
                group.add_argument(flag_name(name), dest=name, const=flag.if_repeated, default=default, **options)


def _argument_options(flag: Flag) -> dict[str, Any]:
    options: dict[str, Any] = {
        "action": _ExtendGiven if flag.repeats else _StoreGiven,
        "nargs": _nargs(flag),
        "metavar": flag.metavar,
        "help": flag.help.replace("%", "%%"),
    }
    if flag.parse:
        options["type"] = _checking(flag.parse)
    return options


def _nargs(flag: Flag) -> str | int | None:
    if flag.positional:
        if flag.many:
            return "*"
        return "?" if flag.optional else None
    if flag.many:
        return "+"
    return None if flag.parse else 0


def flag_type(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Wrap a parser so that argparse shows its message, which argparse would hide for a ValueError."""

    def parsed(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise ArgumentTypeError(str(error)) from None

    return parsed


def _checking(parse: Callable[[str], object]) -> Callable[[str], str]:
    """Return an argparse type that checks the text and leaves it as it is, since the settings parse it themselves.

    The check makes a bad value a usage error that names its flag.
    """

    def checked(text: str) -> str:
        flag_type(parse)(text)
        return text

    return checked
