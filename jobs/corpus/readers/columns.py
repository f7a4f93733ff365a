"""Which column holds the text and which the label."""

from collections.abc import Sequence

from jobs.corpus.options import Options
from jobs.corpus.source import Source
from jobs.wording import listed, quoted
from steering.errors import InputError

# An earlier group wins over a later one. Two names of the same group leave the choice to the user.
_USUAL = {
    "text": (
        {"text"},
        {"sentence", "review", "comment", "texts", "sentences", "reviews", "comments", "review text", "comment text"},
        {"body", "content", "message", "reply", "tweet", "utterance"},
    ),
    "label": (
        {"label"},
        {"class", "style", "sentiment", "emotion", "labels"},
        {"category", "polarity", "tone"},
    ),
}


class UnclearColumns(InputError):
    """The table may be fine, but the user has to say which columns to read."""


def wanted(source: Source, options: Options) -> dict[str, str | None]:
    """The roles that need a column, each with its flag's value."""
    text = {"text": options.text_column}
    return text if source.label is not None else text | {"label": options.label_column}


def number_in(flag: str | None) -> int | None:
    return int(flag) if flag and flag.isdecimal() else None


def names_role(names: Sequence[str], role: str, flag: str | None) -> bool:
    """Whether `names`, taken as a header, has a name for this role. A numbered column must have a usual name."""
    if (number := number_in(flag)) is not None:
        return bool(_candidates(names[number - 1 : number], role, None))
    return bool(_candidates(names, role, flag))


def choose(source: Source, names: Sequence[str], options: Options) -> list[int]:
    """The index of the text's column and, unless the source has one label, of the label's."""
    chosen = {role: _choose(source, names, role, flag) for role, flag in wanted(source, options).items()}
    if len(set(chosen.values())) < len(chosen):
        raise unclear(source, names, "the text and the label cannot be the same column")
    for role, index in chosen.items():
        source.facts.append(f"{role} in column {quoted(names[index].strip()) if names[index] else index + 1}")
    return list(chosen.values())


def unclear(source: Source, names: Sequence[str], problem: str) -> UnclearColumns:
    columns = listed([f"{number} {quoted(name)}" for number, name in enumerate(names, 1)], most=40)
    flags = "--text-column and --label-column" if source.label is None else "--text-column"
    hint = " For a file with a sentence a line, write LABEL=FILE." if len(names) == 1 and source.label is None else ""
    return UnclearColumns(
        f"{source.name}: {problem}. The columns are {columns or 'none'}. "
        f"Choose with {flags}, by name or by number from 1.{hint}"
    )


def missing(role: str, flag: str | None) -> str:
    return f"there is no column {quoted(flag)}" if flag else f"no column has a usual name for the {role}"


def _choose(source: Source, names: Sequence[str], role: str, flag: str | None) -> int:
    if (number := number_in(flag)) is not None and 1 <= number <= len(names):
        return number - 1
    groups = _candidates(names, role, flag)
    if not groups:
        raise unclear(source, names, missing(role, flag))
    best, *others = groups
    if len(best) > 1:
        raise unclear(source, names, f"{' and '.join(quoted(names[index]) for index in best)} could each be the {role}")
    if others and not flag:
        source.notices.append(
            f"{source.name}: the {role} is taken from {quoted(names[best[0]])}, not {quoted(names[others[0][0]])}. "
            f"--{role}-column changes that."
        )
    return best[0]


def _candidates(names: Sequence[str], role: str, flag: str | None) -> list[list[int]]:
    if flag in names:
        return [[index for index, name in enumerate(names) if name == flag]]
    plain = [_plain(name) for name in names]
    groups = [{_plain(flag)}] if flag else _USUAL[role]
    return [found for group in groups if (found := [index for index, name in enumerate(plain) if name in group])]


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())
