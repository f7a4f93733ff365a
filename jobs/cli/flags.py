"""From a class of settings to its flags."""

import inspect
import logging
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import Any, TypeVar

from jobs.settings.base import Settings, flag_name
from steering.errors import InputError

log = logging.getLogger(__name__)

T = TypeVar("T")


class _Given(Action):
    """Collects what was typed in `args.given`, apart from the defaults, so that it can win over --config."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, value: Any, option: str | None = None) -> None:
        if option and self.nargs != 0 and namespace.given.get(self.dest, value) != value:
            if self.const:
                raise InputError(f"{option} is given twice, and takes one value. {self.const}")
            log.warning("%s is given more than once, and only the last counts.", option)
        if option or value:
            namespace.given = {**namespace.given, self.dest: True if self.nargs == 0 else value}


class _Added(Action):
    """The same for a flag that may be repeated."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, value: Any, option: str | None = None) -> None:
        namespace.given = {**namespace.given, self.dest: [*namespace.given.get(self.dest, ()), *value]}


def add_flags(parser: ArgumentParser, kind: type[Settings], *, config: bool = False) -> None:
    """Each class that `kind` inherits from is a group in --help."""
    parser.set_defaults(given={})
    if config:
        parser.add_argument("--config", action=_Given, metavar="FILE.toml", help="read flags from a file")
    flags = kind.flags()
    for owner in reversed(kind.__mro__):
        group = parser.add_argument_group(owner.__doc__)
        for name in (name for name in inspect.get_annotations(owner) if name in flags):
            flag, default = flags[name], getattr(kind, name)
            action = _Added if flag.repeats else _Given
            options: dict[str, Any] = {"action": action, "metavar": flag.metavar, "help": flag.help.replace("%", "%%")}
            if flag.parse:
                options["type"] = _checking(flag.parse)
            if flag.positional:
                single = "?" if flag.optional else None
                parser.add_argument(name, nargs="*" if flag.many else single, **options)
            else:
                options["nargs"] = "+" if flag.many else None if flag.parse else 0
                group.add_argument(flag_name(name), dest=name, const=flag.if_repeated, default=default, **options)


def flag_type(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Lets argparse show the parser's message, which it would hide for a ValueError."""

    def parsed(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise ArgumentTypeError(str(error)) from None

    return parsed


def _checking(parse: Callable[[str], object]) -> Callable[[str], str]:
    """The settings read the text themselves. This check makes a bad value a usage error that names its flag."""

    def checked(text: str) -> str:
        flag_type(parse)(text)
        return text

    return checked
