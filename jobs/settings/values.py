"""Each function reads one setting from its text, or raises a ValueError that says what is wrong with it."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from steering.model.dtype_names import DTYPE_NAMES, dtype_name
from steering.text_files import read_text


def whole_number(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a whole number") from None


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"{text!r} is not a whole number above 0")
    return int(text)


def finite_float(text: str) -> float:
    with suppress(ValueError):
        value = float(text)
        if math.isfinite(value):
            return value
    raise ValueError(f"{text!r} is not a finite number")


def positive_float(text: str) -> float:
    value = finite_float(text)
    if value <= 0:
        raise ValueError(f"{text!r} is not above 0")
    return value


def share_held_out(text: str) -> float:
    value = finite_float(text)
    if not 0 <= value <= 0.5:
        raise ValueError(f"{text!r} is not a share from 0 to 0.5")
    return value


def one_of(*choices: str) -> Callable[[str], str]:
    def choose(text: str) -> str:
        if text not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
        return text

    return choose


def words(text: str) -> str:
    """Check text that a model will read. Python turns the bytes of an argument that is not UTF-8 into surrogates."""
    if any("\ud800" <= char <= "\udfff" for char in text):
        raise ValueError(f"{text!r} is not UTF-8")
    return text


def with_home(text: str) -> str:
    """Expand a leading ~, which no shell does in a TOML file, in Python, or in --out=~/run."""
    return os.path.expanduser(text)  # noqa: PTH111, since Path's raises for an unknown user and rewrites hub names


def path(text: str) -> Path:
    if not text or "\0" in text:  # Path would take an empty one for the current folder
        raise ValueError(f"{text!r} is not a path")
    return Path(with_home(text))


def model_name(text: str) -> str:
    """A folder's name is made absolute, so that its runs and vectors work from anywhere."""
    folder = path(text)
    return str(folder.resolve()) if folder.exists() else text


def judge(text: str) -> str:
    if text.startswith("chat:"):
        return "chat:" + model_name(text.removeprefix("chat:"))
    return text if text in ("combined", "embedding", "ngrams", "vader") else model_name(text)


def dtype(text: str) -> str | None:
    if text == "auto":
        return None
    name = dtype_name(text)
    if name not in DTYPE_NAMES.values():
        raise ValueError(f"{text!r} is not one of {', '.join(DTYPE_NAMES)}")
    return name


def encoding(text: str) -> str:
    try:
        "a".encode(text)
    except (LookupError, ValueError):
        raise ValueError(f"{text!r} is not a known encoding, such as cp1251, gbk or shift_jis") from None
    return text


def separator(text: str) -> str:
    if text in ("tab", "\\t"):
        return "\t"
    if len(text) != 1 or text in '"\r\n ':
        raise ValueError(f"{text!r} is not `tab`, or one character other than a space or a double quote")
    return text


def class_columns(text: str) -> str:
    names = text.split(",")
    if len(names) < 2 or not all(name.strip() for name in names):
        raise ValueError(f"{text!r} is not two or more columns, such as formal,casual")
    return text


def layers(text: str) -> tuple[int, ...]:
    try:
        return tuple(sorted({int(layer) for layer in text.split(",")}))
    except ValueError:
        raise ValueError(f"{text!r} is not a list of layers such as 17,18,19") from None


def shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise ValueError(f"{text!r} is not I/N with I from 0 to N-1, such as 0/4")
    return int(index), int(count)


def strengths(text: str) -> tuple[float | str, ...]:
    """Return the distinct strengths other than 0. A share of the residual stays a text, such as "5%"."""
    parts = [part.strip() for part in text.split(",")]
    factors = {finite_float(part) for part in parts if not part.endswith("%")} - {0}
    shares = {finite_float(part[:-1]) for part in parts if part.endswith("%")} - {0}
    if not factors and not shares:
        raise ValueError("0 is the unsteered model, which is always measured. Give others, such as 1,2,4 or 5%,10%")
    return (*sorted(factors), *(f"{share:g}%" for share in sorted(shares)))


def assignment(text: str) -> str:
    """Check CLASS=TEXT. It is split once the classes are known, since either side may hold an equals sign."""
    if "=" not in text.strip()[1:-1]:
        raise ValueError(f"{text!r} names no class. Write CLASS=..., once for each class, with spaces between")
    return label(words(text))


def request(text: str) -> str:
    """Read CLASS=TEXT or CLASS=@FILE. The file is read at once, so that a job that starts later has the same words."""
    name, _, value = assignment(text).partition("=")
    if value.startswith("@"):
        file_name = value.removeprefix("@")
        from_file = read_text(path(file_name)).strip()
        if not from_file:
            raise ValueError(f"{file_name} is empty")
        return f"{name}= {from_file}"  # with the space, a text that begins with @ names no file when it is read again
    if Path(value).suffix and os.path.isfile(with_home(value)):  # noqa: PTH113, since Path's raises for a long text
        raise ValueError(f"{value} is a file. To take the words from it, write {name}=@{value}")
    return f"{name}={value}"


def label(text: str) -> str:
    return f" {text}" if text.startswith("-") else text  # a class such as -1 must not look like a flag
