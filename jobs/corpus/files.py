"""Reads a corpus file as bytes or as text, and refuses the kinds of file that cannot hold a corpus."""

import gzip
import re
import zlib
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

from jobs.corpus import limits
from jobs.corpus.source import Source
from jobs.wording import cause, printable, quoted
from steering.errors import InputError
from steering.text_files import CODE_PAGES, UNICODE, decode

_GZIP = b"\x1f\x8b"
_REFUSED = {
    b"version https://git-lfs": "a Git LFS pointer, not the data. Fetch the data with `git lfs pull`",
    b"\xd0\xcf\x11\xe0": "an old or password-protected Office file. Save it as .xlsx or CSV, with no password",
    b"%PDF-": "a PDF. Save its text as a table or as a text file",
}

_FOREIGN_WORD = re.compile(r"\w{0,20}[^\x00-\x7f]+\w{0,20}")


def name_of(path: Path) -> str:
    return printable(str(path))


def unpacked_name(path: Path) -> Path:
    """Return the file's name without any .gz, such as reviews.csv for reviews.csv.gz."""
    return Path(path.stem if path.suffix.lower() == ".gz" else path.name)


def read_bytes(path: Path) -> bytes:
    name = name_of(path)
    buffer = BytesIO()
    limits.check_size(name, size=path.stat().st_size)
    with path.open("rb") as file:
        while buffer.write(file.read(2**20)):  # a pipe has no size to check beforehand
            limits.check_size(name, size=buffer.tell())
    data = buffer.getvalue()
    if data.startswith(_GZIP):
        data = _gunzip(name, data)
    for signature, description in _REFUSED.items():
        if data.startswith(signature):
            raise InputError(f"{name} is {description}.")
    return data


def _gunzip(name: str, packed: bytes) -> bytes:
    try:
        with gzip.open(BytesIO(packed)) as file:
            while file.read(2**20):  # measure first, so that too large a file never reaches memory
                limits.check_size(name, size=file.tell())
            file.seek(0)
            return file.read()
    except (EOFError, OSError, zlib.error) as error:
        raise InputError(f"{name} is a truncated or damaged gzip file ({cause(error)}). Fetch it again.") from None


class TextFile(NamedTuple):
    name: str
    text: str  # every line end is \n
    encoding: str
    notices: list[str]

    @classmethod
    def of(cls, name: str, data: bytes, code_page: str | None) -> "TextFile":
        text, encoding = decode(name, data, code_page)
        encoding_name = re.sub("^(ASCII|UTF-8-SIG)$", "UTF-8", encoding.upper()).replace("CP12", "Windows-12")
        is_guessed = not code_page
        notices = []
        if is_guessed and encoding not in UNICODE:
            word = _FOREIGN_WORD.search(text)
            if word:
                notices.append(
                    f"{name} was read as {encoding_name}. If {quoted(word[0])} looks wrong, give --encoding."
                )
        if is_guessed and encoding in CODE_PAGES and _is_mostly_utf_8(data):
            # This raises an error that names the damaged line. A code page would garble all the other lines.
            decode(name, data, "utf-8")
        return cls(name, text, encoding_name, notices)

    def source(self, kind: str, label: str | None = None) -> Source:
        return Source(self.name, [kind, self.encoding], label=label, notices=list(self.notices), used={"encoding"})

    def lines(self) -> list[str]:
        limits.check_size(self.name, rows=self.text.count("\n"))
        # splitlines would also break at characters that may be inside a text.
        lines = self.text.split("\n")
        for number, line in enumerate(lines, 1):
            if len(line) > limits.LINE_CHARS:
                raise InputError(
                    f"{self.name}, line {number} is over the limit of {limits.LINE_CHARS:,} characters. "
                    "Put each row on a line of its own."
                )
        return lines


def _is_mostly_utf_8(data: bytes) -> bool:
    non_ascii = re.sub("[\\x00-\\x7f]+", "", data.decode(errors="replace"))
    return 2 * non_ascii.count("\ufffd") <= len(non_ascii)
