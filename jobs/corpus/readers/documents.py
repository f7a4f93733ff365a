"""Documents, read as prose: text whose lines are wrapped, Markdown, and subtitles."""

import re
from collections.abc import Iterator
from itertools import groupby, pairwise
from statistics import quantiles

from jobs.corpus.files import TextFile
from jobs.wording import cause
from steering.errors import InputError

MARKDOWN_SUFFIXES = (".md", ".markdown")
SUBTITLE_SUFFIXES = (".srt", ".vtt", ".ass", ".ssa")
SUFFIXES = MARKDOWN_SUFFIXES + SUBTITLE_SUFFIXES

WRAPPING_WIDTHS = range(30, 133)  # in characters
LINES_LOOKED_AT = 2000
PAUSE_MILLISECONDS = 3000  # after which a subtitle begins a new paragraph

_SENTENCE_END = re.compile(r"[.!?…][\"'”’»)\]_*]*(\s|$)")  # noqa: RUF001
_CUE_TIMES = re.compile(r"^(\d+:)?\d\d:\d\d[,.]\d{3} --> ", re.MULTILINE)
_SOUND = re.compile(r"\[[^\]]*\]|♪[^♪]*♪")

Paragraph = tuple[int, str]  # the line or the cue at which it begins, and its text


def paragraphs_in(file: TextFile, suffix: str) -> tuple[str, list[Paragraph]] | None:
    """Return the kind of document and its paragraphs, or None if the file is to be read as it stands."""
    if suffix in MARKDOWN_SUFFIXES:
        return "Markdown", list(_markdown(file))
    if suffix in SUBTITLE_SUFFIXES or _CUE_TIMES.search(file.text[:500]):
        return "subtitles", list(_subtitles(file))
    lines = [line.strip() for line in file.lines()]
    if _is_wrapped(lines[:LINES_LOOKED_AT]):
        return "wrapped text", list(_unwrapped(lines))
    return None


def _markdown(file: TextFile) -> Iterator[Paragraph]:
    """Yield the paragraphs of prose, without headings, tables, pictures, HTML and blocks of code."""
    from markdown_it import MarkdownIt
    from mdit_py_plugins.footnote import footnote_plugin
    from mdit_py_plugins.front_matter import front_matter_plugin

    parser = MarkdownIt().enable(["table", "strikethrough"]).use(front_matter_plugin).use(footnote_plugin)
    # The plugin knows only YAML's fences around front matter, and not TOML's.
    text = re.sub(r"\A\+\+\+\n(.*?\n)\+\+\+$", r"---\n\1---", file.text, flags=re.DOTALL | re.MULTILINE)
    for opening, inline in pairwise(parser.parse(text)):
        if opening.type != "paragraph_open":
            continue
        pieces = []
        for part in inline.children or ():
            if part.type in ("text", "code_inline"):
                pieces.append(part.content)
            elif part.type in ("softbreak", "hardbreak") or part.content.lower().startswith("<br"):
                pieces.append(" ")
        prose = " ".join("".join(pieces).split())
        if prose:
            line_number = opening.map[0] + 1 if opening.map else 0
            yield line_number, prose


def _subtitles(file: TextFile) -> Iterator[Paragraph]:
    """Yield a paragraph for the cues between two pauses, since a sentence often runs over several cues."""
    import pysubs2

    try:
        cues = pysubs2.SSAFile.from_string(file.text).get_text_events()
    except (pysubs2.Pysubs2Error, ValueError) as error:
        raise InputError(f"{file.name} cannot be read as subtitles ({cause(error)}). Export it again.") from None
    words: list[str] = []
    first_cue = 0
    last_end = 0
    for number, cue in enumerate(cues, 1):
        if words and cue.start - last_end > PAUSE_MILLISECONDS:
            yield first_cue, " ".join(words)
            words = []
        if not words:
            first_cue = number
        for line in _SOUND.sub("", cue.plaintext).splitlines():
            words += line.lstrip("- ").split()  # a dash marks a change of speaker
        last_end = cue.end
    if words:
        yield first_cue, " ".join(words)


def _is_wrapped(lines: list[str]) -> bool:
    """Return whether most lines break off in mid-sentence, just where the next word would not have fitted."""
    breaks = [(line, following) for line, following in pairwise(lines) if line and following]
    if len(breaks) < 3:
        return False
    lengths = [len(line) for line, _ in breaks]
    width = round(quantiles(lengths, n=10, method="inclusive")[-1])

    mid_sentence = [(line, following) for line, following in breaks if not _SENTENCE_END.search(line[-4:])]
    continued_lines = sum(not following[0].isupper() for _, following in mid_sentence)
    lengths_with_next_word = [len(f"{line} {following.split()[0]}") for line, following in mid_sentence]
    full_lines = sum(0.85 * width <= length <= 1.5 * width for length in lengths_with_next_word)
    sentences = len(_SENTENCE_END.findall("\n".join(lines)))
    return (
        width in WRAPPING_WIDTHS
        and continued_lines >= 0.5 * len(breaks)
        and full_lines >= 0.9 * len(mid_sentence)
        and 10 * sentences >= len(breaks)
    )


def _unwrapped(lines: list[str]) -> Iterator[Paragraph]:
    for is_text, numbered in groupby(enumerate(lines, 1), key=lambda pair: bool(pair[1])):
        if is_text:
            numbers, texts = zip(*numbered, strict=True)
            yield numbers[0], " ".join(" ".join(texts).split())
