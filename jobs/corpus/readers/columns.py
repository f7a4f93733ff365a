"""Decides which columns hold the text, the label and the prompt, or which hold the texts of one class each."""

from collections.abc import Container, Mapping, Sequence
from itertools import chain

from jobs.corpus.options import NO_COLUMN, Options, PromptOptions
from jobs.corpus.readers.layout import Layout, PromptLayout
from jobs.corpus.records import CHATS, PARTS, UNREAD
from jobs.corpus.source import Source
from jobs.wording import listed, quoted
from steering.errors import InputError

# The column names that are recognised without a flag, as `plain` spells them.
# An earlier group wins over a later one. Two names of the same group leave the choice to the user.
USUAL_NAMES = {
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
PROMPT_TO_ANSWER = "prompt to answer"
NAMES_BY_ROLE = {
    **USUAL_NAMES,
    PROMPT_TO_ANSWER: (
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

# Only some records may have these keys, so a reader watches for them to the end of the file.
OPTIONAL = {*PARTS, *UNREAD, *chain(*USUAL_NAMES["prompt"])}

Need = tuple[str, str | None]  # a role that needs a column, and the name or number that a flag gives it


def plain(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


class UnclearColumns(InputError):
    """The table may be fine, but the user has to say which columns to read."""


def needs(source: Source, options: Options) -> list[Need]:
    """Return the roles that this source must have a column for."""
    if isinstance(options, PromptOptions):
        return [(PROMPT_TO_ANSWER, None)]
    if source.label is not None:
        return [("text", options.text_column)]
    if options.class_columns:
        return [("class", name.strip()) for name in options.class_columns.split(",")]
    return [("text", options.text_column), ("label", options.label_column)]


def number_in(flag: str | None) -> int | None:
    return int(flag) if flag and flag.isdecimal() else None


def names_role(names: Sequence[str], role: str, flag: str | None) -> bool:
    """Return whether `names`, as a header, has a column for this role. A numbered column must have a usual name."""
    number = number_in(flag)
    if number is None:
        return bool(_candidates(names, role, flag))
    if role == "class":
        return number <= len(names)
    return bool(_candidates(names[number - 1 : number], role, None))


def usual_classes(names: Sequence[str]) -> list[dict[int, str]]:
    """Return each set of `CLASS_COLUMNS` that the header has, as the classes' labels by column."""
    plain_names = list(map(plain, names))
    column_sets = []
    for labels_by_name in CLASS_COLUMNS:
        if all(plain_names.count(name) == 1 for name in labels_by_name):
            column_sets.append({plain_names.index(name): label for name, label in labels_by_name.items()})
    return column_sets


def choose(source: Source, names: Sequence[str], options: Options) -> Layout:
    """Return the layout of a table with these column names, and note the choices in `source`."""
    if isinstance(options, PromptOptions):
        prompt = _take_column(source, names, PROMPT_TO_ANSWER, None)
        return with_context(source, names, options, PromptLayout({}, prompt=[prompt]))

    is_alpaca = set(map(plain, names)) >= ALPACA
    if is_alpaca and not options.text_column:
        names = ["" if plain(name) == "text" else name for name in names]

    class_columns = _class_columns(source, names, options)
    if class_columns:
        column_names = [_name_or_number(names, index) for index in class_columns]
        source.facts.append(f"a class in each of the columns {listed(column_names)}")
        return with_context(source, names, options, Layout(class_columns))

    text = _take_column(source, names, "text", options.text_column)
    label = None
    if source.label is None:
        label = _take_column(source, names, "label", options.label_column)
    if text == label:
        raise unclear(source, names, "the text and the label cannot be the same column")
    return with_context(source, names, options, Layout({text: None}, label))


def with_context(source: Source, names: Sequence[str], options: Options, layout: Layout) -> Layout:
    """Keep the layout's text and label columns, and add the columns that say what the texts answer."""
    taken = {*layout.texts, layout.label}
    if isinstance(layout, PromptLayout):
        prompt = [layout.prompt[0]]
    else:
        prompt = _prompt_column(source, names, options.prompt_column, taken)
    taken.update(prompt)
    free = {plain(name): index for index, name in enumerate(names) if index not in taken}

    if prompt and plain(names[prompt[0]]) == "instruction":
        for name in ("input", "context"):
            if name in free:
                prompt.append(free.pop(name))
    # The order is reversed so that a part's first name in PARTS wins.
    parts = {part: free[name] for name, part in reversed(PARTS.items()) if name in free}
    if options.prompt_column == NO_COLUMN:
        parts.pop("chat", None)
    return type(layout)(
        texts=layout.texts,
        label=layout.label,
        prompt=prompt,
        parts=parts,
        pair=free.get(plain(PAIR)),
        role=None if options.text_column else free.get("role"),
        unread=[names[index].strip() for name, index in free.items() if name in UNREAD],
    )


def single_column(options: Options) -> Layout:
    """Return the layout of a plain list."""
    return PromptLayout({}, prompt=[0]) if isinstance(options, PromptOptions) else Layout({0: None})


def unclear(source: Source, names: Sequence[str], problem: str, role: str = "text") -> UnclearColumns:
    columns = listed([f"{number} {quoted(name)}" for number, name in enumerate(names, 1)], most=40)
    other_ways = ""
    if role == "prompt":
        flags = f"--prompt-column (or give it {NO_COLUMN})"
    elif role == "class":
        flags = "--class-columns"
    elif source.label is not None:
        flags = "--text-column"
    else:
        flags = "--text-column and --label-column"
        if len(names) > 1:
            other_ways = " If each column holds a class, name them with --class-columns A,B."
        other_ways += " For a file with a sentence a line, or of one class, write LABEL=FILE."
    return UnclearColumns(
        f"{source.name}: {problem}. The columns are {columns or 'none'}. "
        f"Choose with {flags}, by name or by number from 1.{other_ways}"
    )


def missing(role: str, flag: str | None) -> str:
    return f"there is no column {quoted(flag)}" if flag else f"no column has a usual name for the {role}"


def _class_columns(source: Source, names: Sequence[str], options: Options) -> Mapping[int, str]:
    """Return the classes' labels by column, or nothing if the table is to be read as one text a row."""
    if options.class_columns and source.label is None:
        source.used.add("class_columns")
        chosen = [_find_column(source, names, role, flag) for role, flag in needs(source, options)]
        if len(set(chosen)) < len(chosen):
            raise unclear(source, names, "--class-columns names a column twice", "class")
        return {index: names[index].strip() or str(index + 1) for index in chosen}
    if options.text_column:
        return {}
    return _detected_class_columns(source, names, options)


def _detected_class_columns(source: Source, names: Sequence[str], options: Options) -> Mapping[int, str]:
    """Recognise class columns by their usual names, and refuse a table that can be read in several ways."""
    column_sets = usual_classes(names)
    if not column_sets:
        return {}
    ways = []
    for column_set in column_sets:
        column_names = ",".join(names[index].strip() for index in column_set)
        ways.append(f"--class-columns {column_names}")

    # A chat column beside a pair is only a copy of the chosen answer.
    candidates = chain.from_iterable(_candidates(names, "text", None))
    text_columns = [index for index in candidates if plain(names[index]) not in CHATS]
    has_label = source.label is not None or _candidates(names, "label", options.label_column)
    if text_columns and has_label:
        source.notices.append(f"{source.name} is read as a text a row. {ways[0]} reads a class from each column.")
        return {}
    if source.label is not None or options.label_column:
        cause = "LABEL=FILE" if source.label is not None else "--label-column"
        raise UnclearColumns(
            f"{source.name} has a class in each of two columns, but {cause} gives one class a row. "
            "Name the file alone to read both, or choose one column with --text-column."
        )
    if text_columns:
        ways.append(f"--text-column {names[text_columns[0]].strip()} with a --label-column")
    if len(ways) > 1:
        raise UnclearColumns(f"{source.name} can be read in more than one way. Give {', or '.join(ways)}.")
    return column_sets[0]


def _prompt_column(source: Source, names: Sequence[str], flag: str | None, taken: Container[int | None]) -> list[int]:
    """Return the prompt's column in a list, which is empty if the table has no prompt."""
    if flag == NO_COLUMN:
        return []
    if not flag:
        names = ["" if index in taken else name for index, name in enumerate(names)]
        if not _candidates(names, "prompt", None):
            return []
    index = _take_column(source, names, "prompt", flag)
    if index in taken:
        raise InputError(f"{source.name}: --prompt-column names column {index + 1}, which holds a text or the label.")
    return [index]


def _take_column(source: Source, names: Sequence[str], role: str, flag: str | None) -> int:
    """Find the column for a role, and note the choice in `source`."""
    index = _find_column(source, names, role, flag)
    source.facts.append(f"{role} in column {_name_or_number(names, index)}")
    source.used.add(f"{role}_column")
    return index


def _find_column(source: Source, names: Sequence[str], role: str, flag: str | None) -> int:
    number = number_in(flag)
    if number is not None and 1 <= number <= len(names):
        return number - 1
    groups = _candidates(names, role, flag)
    if not groups:
        raise unclear(source, names, missing(role, flag), role)
    best, *others = groups
    if len(best) > 1:
        problem = f"{' and '.join(quoted(names[index]) for index in best)} could each be the {role}"
        raise unclear(source, names, problem, role)
    if others and not flag:
        runner_up = names[others[0][0]]
        if plain(runner_up) != "input":
            source.notices.append(
                f"{source.name}: the {role} is taken from {quoted(names[best[0]])}, not {quoted(runner_up)}. "
                f"--{role}-column changes that."
            )
    return best[0]


def _candidates(names: Sequence[str], role: str, flag: str | None) -> list[list[int]]:
    """Return the columns that could have this role, in groups of equal rank, the best group first."""
    if flag in names:
        return [[index for index, name in enumerate(names) if name == flag]]
    plain_names = list(map(plain, names))
    name_groups = [{plain(flag)}] if flag else NAMES_BY_ROLE[role]
    candidates = []
    for name_group in name_groups:
        indices = [index for index, name in enumerate(plain_names) if name in name_group]
        if indices:
            candidates.append(indices)
    return candidates


def _name_or_number(names: Sequence[str], index: int) -> str:
    return quoted(names[index].strip()) if names[index] else str(index + 1)
