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
    """Headings, tables, pictures, HTML and blocks of code are no prose."""
    from markdown_it import MarkdownIt
    from mdit_py_plugins.footnote import footnote_plugin
    from mdit_py_plugins.front_matter import front_matter_plugin

    parser = MarkdownIt().enable(["table", "strikethrough"]).use(front_matter_plugin).use(footnote_plugin)
    text = re.sub(
        r"\A\+\+\+\n(.*?\n)\+\+\+$", r"---\n\1---", file.text, flags=re.DOTALL | re.MULTILINE
    )  # TOML's fences
    for opening, inline in pairwise(parser.parse(text)):
        if opening.type != "paragraph_open":
            continue
        pieces = []
        for part in inline.children or ():
            if part.type in ("text", "code_inline"):
                pieces.append(part.content)
            elif part.type in ("softbreak", "hardbreak"):
                pieces.append(" ")
        if prose := " ".join("".join(pieces).split()):
            yield (opening.map[0] + 1 if opening.map else 0), prose


def _subtitles(file: TextFile) -> Iterator[Paragraph]:
    """A sentence often runs over several cues, so cues are joined up to a pause."""
    import pysubs2

    try:
        cues = pysubs2.SSAFile.from_string(file.text).get_text_events()
    except (pysubs2.Pysubs2Error, ValueError) as error:
        raise InputError(f"{file.name} cannot be read as subtitles ({cause(error)}). Export it again.") from None
    said: list[str] = []
    first_cue = last_end = 0
    for number, cue in enumerate(cues, 1):
        if said and cue.start - last_end > PAUSE_MILLISECONDS:
            yield first_cue, " ".join(said)
            said = []
        if not said:
            first_cue = number
        for line in _SOUND.sub("", cue.plaintext).splitlines():
            said += line.lstrip("- ").split()  # a dash marks a change of speaker
        last_end = cue.end
    if said:
        yield first_cue, " ".join(said)


def _is_wrapped(lines: list[str]) -> bool:
    """Whether most lines break off in mid-sentence, just where the next word would not have fitted."""
    breaks = [(line, following) for line, following in pairwise(lines) if line and following]
    if len(breaks) < 3:
        return False
    width = round(quantiles([len(line) for line, _ in breaks], n=10, method="inclusive")[-1])
    open_ended = [(line, following) for line, following in breaks if not _SENTENCE_END.search(line[-4:])]
    continued = sum(not following[0].isupper() for _, following in open_ended)
    full = sum(0.85 * width <= len(f"{line} {following.split()[0]}") <= 1.5 * width for line, following in open_ended)
    sentences = len(_SENTENCE_END.findall("\n".join(lines)))
    return (
        width in WRAPPING_WIDTHS
        and continued >= 0.5 * len(breaks)
        and full >= 0.9 * len(open_ended)
        and 10 * sentences >= len(breaks)
    )


def _unwrapped(lines: list[str]) -> Iterator[Paragraph]:
    for is_text, numbered in groupby(enumerate(lines, 1), key=lambda pair: bool(pair[1])):
        if is_text:
            numbers, texts = zip(*numbered, strict=True)
            yield numbers[0], " ".join(" ".join(texts).split())
