"""What a user can say about how to read a corpus."""

from dataclasses import dataclass, fields

NO_COLUMN = "none"


@dataclass(frozen=True)
class Options:
    """Each field is the flag of the same name. None leaves the choice to the reader."""

    text_column: str | None = None
    label_column: str | None = None
    prompt_column: str | None = None
    class_columns: str | None = None
    separator: str | None = None
    classes: str | None = None
    split_sentences: bool | None = None
    encoding: str | None = None
    subset: str | None = None
    split: str | None = None

    @classmethod
    def flags(cls) -> list[str]:
        return [field.name for field in fields(cls)]

    def given(self) -> list[tuple[str, object]]:
        """Return each flag that was given, spelt as it is typed (`--text-column`), with its value."""
        values = ((name, getattr(self, name)) for name in self.flags())
        return [(f"--{name.replace('_', '-')}", value) for name, value in values if value is not None]


class PromptOptions(Options):
    """Options for reading a file of prompts. Each record's text is then its prompt, and any answer is left out."""
