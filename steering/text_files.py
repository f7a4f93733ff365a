"""Bytes to text, for every file that a person saves: data, prompts, templates and settings."""

from pathlib import Path

import chardet

from steering.errors import InputError

UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
CODE_PAGES = ("cp1252", "cp1250", "cp1251", "cp1253", "mac-roman", "cp932", "cp949", "gb18030", "big5")


def decode(name: str, data: bytes, code_page: str | None = None) -> tuple[str, str]:
    """Return the text, with \\n for every line end, and its encoding. `code_page` is for bytes that are not Unicode."""
    # Without a newline after it, a last accented letter could pass for the start of a UTF-8 sequence.
    padded = data + b"\n" if data[-1:] > b"\x7f" else data
    detected = chardet.detect(
        padded,
        max_bytes=len(data) + 2,
        compat_names=False,
        include_encodings=UNICODE if code_page else UNICODE + CODE_PAGES,
        no_match_encoding=None,
    )["encoding"]
    encoding = detected or code_page or "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if not detected and b"\0" in data:
            raise InputError(f"{name} is a binary file. Give text or a table, and unpack any archive first.") from None
        valid_text = data[: error.start].decode(encoding, "replace")
        line = _unify_lines(valid_text).count("\n") + 1
        raise InputError(
            f"{name}, line {line} is not valid {encoding.upper()}: the file is truncated, damaged or in another "
            "encoding. Mend that line, or save the file as UTF-8."
        ) from None
    return _unify_lines(text), encoding


def read_text(path: Path) -> str:
    try:
        return decode(str(path), path.read_bytes())[0]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _unify_lines(text: str) -> str:
    # Files joined with cat have a byte-order mark wherever one of them began.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n").removeprefix("\ufeff")
