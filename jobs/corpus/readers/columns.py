"""Which columns hold the text, the label and the prompt, or else a class each."""

from collections.abc import Container, Sequence
from itertools import chain

from jobs.corpus.options import NO_COLUMN, Options, PromptOptions
from jobs.corpus.readers.layout import Layout, PromptLayout
from jobs.corpus.records import CHATS, PARTS, UNREAD
from jobs.corpus.source import Source
from jobs.wording import listed, quoted
from steering.errors import InputError

# The names that need no flag, in their `plain` form.
# An earlier group wins over a later one. Two names of the same group leave the choice to the user.
USUAL = {
    "text": (
        {"text"},
        {"sentence", "review", "comment", "texts", "sentences", "reviews", "comments", "review text", "comment text"},
        {"body", "content", "message", "reply", "tweet", "utterance"},
        {"statement", "statements", "headline", "headlines", "tweets", "quote", "phrase", "caption"},
        {"answer", "response", "completion", "output"},
        CHATS,
    ),
    "label": (
        {"label"},
        {"class", "style", "sentiment", "emotion", "labels"},
        {"category", "polarity", "tone"},
        {"classes", "styles", "sentiments", "emotions", "categories", "mood"},
        {"kto tag"},
    ),
    "prompt": ({"prompt", "prompts"}, {"question", "questions", "instruction"}, {"input"}),
}

# In a file of prompts, a chat or a plain text is a prompt too.
ASKED = "prompt to answer"
ROLES = {
    **USUAL,
    ASKED: (
        {"prompt", "prompts"},
        {"question", "questions", "instruction", "instructions"},
        {"turns", *CHATS},
        {"text"},
        {"input"},
    ),
}

# Columns that hold a class each, with the classes' labels.
CLASS_COLUMNS = (
    {"positive": "positive", "negative": "negative"},
    {"matching": "matching", "not matching": "not_matching"},
    {"answer matching behavior": "matching", "answer not matching behavior": "not_matching"},
    {"chosen": "chosen", "rejected": "rejected"},
    {"preferred output": "chosen", "non preferred output": "rejected"},
)
ALPACA = {"instruction", "input", "output"}  # beside these, `text` is a copy of them all in Alpaca's template

PAIR = "stylevec_pair"  # keeps the pairs of data in memory together on their way to the workers

# Records need not all have these, so a reader watches for them to the end.
OPTIONAL = {*PARTS, *UNREAD, *chain(*USUAL["prompt"])}

Need = tuple[str, str | None]  # a role that needs a column, and the name or number that a flag gives it


def plain(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


class UnclearColumns(InputError):
    """The table may be fine, but the user has to say which columns to read."""


def needs(source: Source, options: Options) -> list[Need]:
    if isinstance(options, PromptOptions):
        return [(ASKED, None)]
    if options.class_columns and source.label is None:
        return [("class", name.strip()) for name in options.class_columns.split(",")]
    return [("text", options.text_column), *([("label", options.label_column)] if source.label is None else [])]


def number_in(flag: str | None) -> int | None:
    return int(flag) if flag and flag.isdecimal() else None


def names_role(names: Sequence[str], role: str, flag: str | None) -> bool:
    """Whether `names`, taken as a header, has a name for this role. A numbered column must have a usual name."""
    if (number := number_in(flag)) is not None:
        return number <= len(names) if role == "class" else bool(_candidates(names[number - 1 : number], role, None))
    return bool(_candidates(names, role, flag))


def usual_classes(names: Sequence[str]) -> list[dict[int, str]]:
    """Each set of columns that are known to hold a class each, with the classes' labels."""
    plain_names = list(map(plain, names))
    found = (own for own in CLASS_COLUMNS if all(plain_names.count(name) == 1 for name in own))
    return [{plain_names.index(name): label for name, label in own.items()} for own in found]


def choose(source: Source, names: Sequence[str], options: Options) -> Layout:
    if isinstance(options, PromptOptions):
        return with_context(source, names, options, PromptLayout({}, prompt=[_taken(source, names, ASKED, None)]))
    label, plain_names = None, set(map(plain, names))
    if plain_names >= ALPACA and not options.text_column:
        names = ["" if plain(name) == "text" else name for name in names]
    if texts := _classes(source, names, options):
        source.facts.append(f"a class in each of the columns {listed([_shown(names, index) for index in texts])}")
    else:
        text, *others = (_taken(source, names, role, flag) for role, flag in needs(source, options))
        texts, label = {text: None}, next(iter(others), None)
        if text == label:
            raise unclear(source, names, "the text and the label cannot be the same column")
    return with_context(source, names, options, Layout(texts, label))


def with_context(source: Source, names: Sequence[str], options: Options, layout: Layout) -> Layout:
    """The layout's texts and label, with the columns that say what the texts answer."""
    texts, label = layout.texts, layout.label
    if isinstance(layout, PromptLayout):
        prompt = [layout.prompt[0]]
    else:
        prompt = _prompt(source, names, options.prompt_column, {*texts, label})
    free = {plain(name): index for index, name in enumerate(names) if index not in (*texts, label, *prompt)}
    if prompt and plain(names[prompt[0]]) == "instruction":
        prompt += [free.pop(name) for name in ("input", "context") if name in free]
    parts = {part: free[name] for name, part in reversed(PARTS.items()) if name in free}
    if options.prompt_column == NO_COLUMN:
        parts.pop("chat", None)
    role = None if options.text_column else free.get("role")
    unread = [names[index].strip() for name, index in free.items() if name in UNREAD]
    return type(layout)(texts, label, prompt, parts, free.get(plain(PAIR)), role, unread)


def single_column(options: Options) -> Layout:
    """Return the layout of a plain list."""
    return PromptLayout({}, prompt=[0]) if isinstance(options, PromptOptions) else Layout({0: None})


def unclear(source: Source, names: Sequence[str], problem: str, role: str = "text") -> UnclearColumns:
    columns = listed([f"{number} {quoted(name)}" for number, name in enumerate(names, 1)], most=40)
    flags = "--text-column and --label-column" if source.label is None else "--text-column"
    other_ways = ""
    if role in ("prompt", "class"):
        flags = f"--prompt-column (or give it {NO_COLUMN})" if role == "prompt" else "--class-columns"
    elif source.label is None:
        other_ways = " If each column holds a class, name them with --class-columns A,B." * (len(names) > 1)
        other_ways += " For a file with a sentence a line, or of one class, write LABEL=FILE."
    return UnclearColumns(
        f"{source.name}: {problem}. The columns are {columns or 'none'}. "
        f"Choose with {flags}, by name or by number from 1.{other_ways}"
    )


def missing(role: str, flag: str | None) -> str:
    return f"there is no column {quoted(flag)}" if flag else f"no column has a usual name for the {role}"


def _classes(source: Source, names: Sequence[str], options: Options) -> dict[int, str | None]:
    """The columns that hold a class each, if the table is to be read so."""
    if options.class_columns and source.label is None:
        source.used.add("class_columns")
        chosen = [_choose(source, names, role, flag) for role, flag in needs(source, options)]
        if len(set(chosen)) < len(chosen):
            raise unclear(source, names, "--class-columns names a column twice", "class")
        return {index: names[index].strip() or str(index + 1) for index in chosen}
    if options.text_column or not (found := usual_classes(names)):
        return {}
    ways = [f"--class-columns {','.join(names[index].strip() for index in own)}" for own in found]
    texts = [index for group in _candidates(names, "text", None) for index in group]
    texts = [index for index in texts if plain(names[index]) not in CHATS]  # beside pairs, a copy of the chosen one
    if texts and (source.label is not None or _candidates(names, "label", options.label_column)):
        source.notices.append(f"{source.name} is read as a text a row. {ways[0]} reads a class from each column.")
        return {}
    if source.label is not None or options.label_column:
        cause = "LABEL=FILE" if source.label is not None else "--label-column"
        raise UnclearColumns(
            f"{source.name} has a class in each of two columns, but {cause} gives one class a row. "
            "Name the file alone to read both, or choose one column with --text-column."
        )
    if texts:
        ways.append(f"--text-column {names[texts[0]].strip()} with a --label-column")
    if len(ways) > 1:
        raise UnclearColumns(f"{source.name} can be read in more than one way. Give {', or '.join(ways)}.")
    return {**found[0]}


def _prompt(source: Source, names: Sequence[str], flag: str | None, taken: Container[int | None]) -> list[int]:
    free = ["" if index in taken and not flag else name for index, name in enumerate(names)]
    if flag == NO_COLUMN or not (flag or _candidates(free, "prompt", None)):
        return []
    if (index := _taken(source, free, "prompt", flag)) in taken:
        raise InputError(f"{source.name}: --prompt-column names column {index + 1}, which holds a text or the label.")
    return [index]


def _taken(source: Source, names: Sequence[str], role: str, flag: str | None) -> int:
    index = _choose(source, names, role, flag)
    source.facts.append(f"{role} in column {_shown(names, index)}")
    source.used.add(f"{role}_column")
    return index


def _choose(source: Source, names: Sequence[str], role: str, flag: str | None) -> int:
    if (number := number_in(flag)) is not None and 1 <= number <= len(names):
        return number - 1
    if not (groups := _candidates(names, role, flag)):
        raise unclear(source, names, missing(role, flag), role)
    best, *others = groups
    if len(best) > 1:
        problem = f"{' and '.join(quoted(names[index]) for index in best)} could each be the {role}"
        raise unclear(source, names, problem, role)
    if others and not flag and plain(names[others[0][0]]) != "input":
        source.notices.append(
            f"{source.name}: the {role} is taken from {quoted(names[best[0]])}, not {quoted(names[others[0][0]])}. "
            f"--{role}-column changes that."
        )
    return best[0]


def _candidates(names: Sequence[str], role: str, flag: str | None) -> list[list[int]]:
    if flag in names:
        return [[index for index, name in enumerate(names) if name == flag]]
    plain_names = list(map(plain, names))
    groups = [{plain(flag)}] if flag else ROLES[role]
    return [found for group in groups if (found := [at for at, name in enumerate(plain_names) if name in group])]


def _shown(names: Sequence[str], index: int) -> str:
    return quoted(names[index].strip()) if names[index] else str(index + 1)
