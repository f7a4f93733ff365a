"""A text file of a corpus, with what its reader should tell the user about its encoding."""

import re
from typing import NamedTuple

from jobs.corpus import limits
from jobs.corpus.source import Source
from jobs.wording import quoted
from steering.errors import InputError
from steering.text_files import CODE_PAGES, UNICODE, decode

_FOREIGN_WORD = re.compile(r"\w{0,20}[^\x00-\x7f]+\w{0,20}")


class TextFile(NamedTuple):
    name: str
    text: str  # every line end is \n
    encoding: str
    notices: list[str]

    @classmethod
    def of(cls, name: str, data: bytes, code_page: str | None) -> "TextFile":
        text, encoding = decode(name, data, code_page)
        shown, notices = re.sub("^(ASCII|UTF-8-SIG)$", "UTF-8", encoding.upper()).replace("CP12", "Windows-12"), []
        if encoding not in UNICODE and not code_page and (word := _FOREIGN_WORD.search(text)):
            notices.append(f"{name} was read as {shown}. If {quoted(word[0])} looks wrong, give --encoding.")
        if encoding in CODE_PAGES and not code_page and _is_mostly_utf_8(data):
            decode(name, data, "utf-8")  # this names the damaged line, where a code page would garble all the others
        return cls(name, text, shown, notices)

    def source(self, kind: str, label: str | None = None) -> Source:
        return Source(self.name, [kind, self.encoding], label=label, notices=list(self.notices), used={"encoding"})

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


def _is_mostly_utf_8(data: bytes) -> bool:
    foreign = re.sub("[\\x00-\\x7f]+", "", data.decode(errors="replace"))
    return 2 * foreign.count("\ufffd") <= len(foreign)
