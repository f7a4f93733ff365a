"""Bytes to text. Unicode is recognised, Windows-1252 is assumed with a notice, and the rest needs --encoding."""

import codecs
import re
from typing import NamedTuple

from charset_normalizer import from_bytes

from jobs.corpus import limits
from jobs.corpus.source import Source
from jobs.wording import quoted
from steering.errors import InputError

_MARKS = {
    codecs.BOM_UTF8: "UTF-8",
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
}
_WESTERN = "Windows-1252"
_CONTROL = re.compile("[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_FOREIGN_WORD = re.compile(r"\w{0,20}[^\x00-\x7f]+\w{0,20}")
# How other code pages look when they are read as Windows-1252.
_GARBLED = re.compile(
    r"([^\x00-\x7f])(?!\1)[^\x00-\x7f]{3,}"  # whole words with no ASCII letter: Cyrillic, Greek, Japanese
    r"|[¤¦¨ª¬¯³¶\xb8¹][^\x00-\x7f]"  # a rare symbol as half of a character: Chinese
    r"|(?<=[a-z])[³¹¿±¼¾](?=[a-z])"  # a symbol inside a word: Central European
    r"|(?<=[a-z])[À-ÖØ-ÞŽŠŸ]"  # a capital inside a word: Mac Roman
)


class Decoded(NamedTuple):
    name: str
    text: str  # every line end is \n
    encoding: str
    notices: list[str]

    def source(self, kind: str, label: str | None = None) -> Source:
        return Source(self.name, [kind, self.encoding], label=label, notices=list(self.notices))

    def lines(self) -> list[str]:
        limits.check_size(self.name, rows=self.text.count("\n"))
        # Not splitlines, which also breaks at characters that may be inside a text.
        lines = self.text.split("\n")
        for number, line in enumerate(lines, 1):
            if len(line) > limits.LINE_CHARS:
                raise InputError(
                    f"{self.name}, line {number} is over the limit of {limits.LINE_CHARS:,} characters. "
                    "Put each row on a line of its own."
                )
        return lines


def decode(name: str, data: bytes, given: str | None) -> Decoded:
    """`given` is --encoding. It does not apply to a file that is plainly Unicode, so sources can be mixed."""
    encoding = _marked_encoding(data) or _unmarked_encoding(name, data, given)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = _unify_lines(data[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise InputError(
            f"{name}, line {line} is not valid {encoding}: the file is truncated, damaged or in another encoding. "
            "Mend that line, or give the right --encoding."
        ) from None
    _refuse_binary(name, text)
    text = _unify_lines(text)
    notices = []
    if encoding == _WESTERN != given and (word := _FOREIGN_WORD.search(text)):
        notices.append(f"{name} was read as {_WESTERN}. If {quoted(word[0])} looks wrong, give --encoding.")
    return Decoded(name, text, encoding, notices)


def _marked_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # In UTF-16 with no mark, the zero halves of ASCII characters all fall on one side.
    head = data[:4096]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(even - odd) > max(len(head) / 20, 4 * min(even, odd), 2):
        return "UTF-16-BE" if even > odd else "UTF-16-LE"
    return None


def _unmarked_encoding(name: str, data: bytes, given: str | None) -> str:
    if data.isascii():
        return "UTF-8"
    text = data.decode(errors="replace")
    bad = text.count("\ufffd") - data.count("\ufffd".encode())
    good = _foreign_chars(text) - bad
    # UTF-8 with a few bad bytes is damaged UTF-8. Another reading would garble all the rest.
    if not bad or (good >= bad and not given):
        return "UTF-8"
    return given or _guess(name, data)


def _guess(name: str, data: bytes) -> str:
    text = data.decode(_WESTERN, "replace")
    _refuse_binary(name, text)
    # Detectors mistake Windows-1252 for its neighbours, so one only suggests a name once that reading has failed.
    if sum(len(match[0]) for match in _GARBLED.finditer(text)) < _foreign_chars(text) / 8:
        return _WESTERN
    likeliest = from_bytes(data).best()
    raise InputError(
        f"{name} is not UTF-8 or UTF-16, and does not look like {_WESTERN}. Save it as UTF-8, or name its encoding "
        f"with --encoding{f' (perhaps {likeliest.encoding})' if likeliest else ''}."
    )


def _foreign_chars(text: str) -> int:
    return len(text) - len(text.encode("ascii", "ignore"))


def _refuse_binary(name: str, text: str) -> None:
    head = text[:4096]
    if len(_CONTROL.findall(head)) > max(len(head) / 20, 2):
        raise InputError(f"{name} is a binary file. Give text, JSON, Parquet or xlsx, and unpack any archive first.")


def _unify_lines(text: str) -> str:
    # Files joined with cat have a byte-order mark wherever one of them began.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n").removeprefix("\ufeff")
