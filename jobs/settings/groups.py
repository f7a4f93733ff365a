"""The settings that several commands share. Each class's docstring is its heading in --help."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from jobs.corpus import Corpus, Options, Row, is_in_memory, read_corpus, select
from jobs.corpus.corpus import held_out_ids
from jobs.settings import values
from jobs.settings.base import Settings, setting
from steering.errors import InputError
from steering.evaluation import EMBEDDING_MODEL

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT_SHARE = 0.2
ANSWER_TOKENS = 128
DEFAULT_JUDGES = ("combined", "embedding")
_FOR_PAIRS = "To read a class from each of several columns, give --class-columns A,B."


@dataclass(frozen=True, kw_only=True)
class DataSettings(Settings):
    """reading"""

    data: tuple[Any, ...] = setting(
        str,
        "DATA",
        "a table (CSV, TSV, JSON, JSON Lines, Parquet, xlsx), LABEL=FILE with a sentence a line, a folder with a file "
        "or subfolder for each class, a saved data set, hf:OWNER/NAME, yelp:DIR, goemotions:DIR or shakespeare:DIR "
        "(default: the bundled sample)",
        default=(),
        many=True,
        positional=True,
        keeps=is_in_memory,
    )
    text_column: str | None = setting(
        str, "COLUMN", "a name, or a number from 1 (default: text, sentence, ...)", if_repeated=_FOR_PAIRS
    )
    label_column: str | None = setting(str, "COLUMN", "a name, or a number from 1 (default: label, class, ...)")
    prompt_column: str | None = setting(
        str, "COLUMN", "what the text answers, or `none` (default: prompt, question, ...)"
    )
    class_columns: str | None = setting(
        values.class_columns,
        "A,B",
        "columns that each hold a class's texts (default: positive,negative, matching,not_matching or chosen,rejected)",
        separator=",",
    )
    separator: str | None = setting(values.separator, "CHARACTER", "between a table's fields (default: detected)")
    classes: str | None = setting(str, "A,B", "keep only these classes", separator=",")
    split_sentences: bool | None = setting(None, None, "make a row of each sentence of a text")
    encoding: str | None = setting(values.encoding, "NAME", "of files that are not Unicode (default: detected)")
    subset: str | None = setting(str, "NAME", "the config of a hub data set")
    split: str | None = setting(str, "NAME", "the split of a hub or saved data set (default: train)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.class_columns and (self.text_column or self.label_column):
            raise InputError(
                "--class-columns reads a class from each column, and --text-column and --label-column a text a row. "
                "Give one kind."
            )

    @property
    def reading(self) -> Options:
        return Options(**{name: getattr(self, name) for name in Options.flags()})

    def with_data(self, data: Any, **changes: Any) -> Self:
        """Return these settings with other data, and without the reading flags, which do not apply to it."""
        return replace(self, data=data, **dict.fromkeys(Options.flags()), **changes)

    def read_corpus(self) -> Corpus:
        return read_corpus(self.data, self.reading)


@dataclass(frozen=True, kw_only=True)
class SampleSettings(DataSettings):
    """selection"""

    limit: int | None = setting(values.positive_int, "N", "take N rows, from each class in turn (default: all)")
    max_chars: int | None = setting(values.positive_int, "N", "take only texts shorter than N characters")
    seed: int | None = setting(values.whole_number, "N", "decides which sentences are taken (default: 0)")
    hold_out: float | None = setting(
        values.share_held_out,
        "SHARE",
        f"keep this share of each class out of the vectors, to judge and test them (default: {HELD_OUT_SHARE})",
    )

    @property
    def held_out_share(self) -> float:
        return HELD_OUT_SHARE if self.hold_out is None else self.hold_out

    def sample(self, corpus: Corpus) -> list[Row]:
        """Return the rows that a run takes with --limit or --hold-out. With neither flag, return all that were read."""
        rows = corpus.rows
        if self.limit or self.hold_out:
            held_out = held_out_ids(rows, self.held_out_share, self.max_chars)
            rows = [row for row in rows if row.id not in held_out]
        return select(rows, seed=self.seed or 0, limit=self.limit, max_chars=self.max_chars)


@dataclass(frozen=True, kw_only=True)
class DeviceSettings(Settings):
    """device"""

    device: str | None = setting(str, "NAME", "cpu, cuda, cuda:N or mps (default: the best that is here)")
    device_map: str | None = setting(values.one_of("auto"), "auto", "spread the model over all devices, in one process")
    trust_remote_code: bool = setting(None, None, "let the code that comes with a model run", False)


@dataclass(frozen=True, kw_only=True)
class ModelSettings(DeviceSettings):
    """model"""

    model: str | None = setting(
        values.model_name, "MODEL", f"a hub name or a folder (default: the run's or the vector's, or {DEFAULT_MODEL})"
    )
    revision: str | None = setting(str, "NAME", "a branch, tag or commit of a hub model")
    dtype: str | None = setting(values.dtype, "{fp32,bf16,fp16}", "the weights' (default: bf16 on CUDA, else fp32)")


@dataclass(frozen=True, kw_only=True)
class TrackingSettings(Settings):
    """tracking"""

    track: str | None = setting(
        values.one_of("tensorboard", "wandb", "mlflow"),
        "{tensorboard,wandb,mlflow}",
        "log settings, progress and scores there",
    )


@dataclass(frozen=True, kw_only=True)
class PromptSettings(Settings):
    """prompt"""

    prompt_template: str | None = setting(
        values.with_home, "alpaca|none|FILE", "FILE holds {prompt} (default: the model's chat template)"
    )
    system: str | None = setting(values.words, "TEXT", "a system prompt")
    thinking: bool = setting(None, None, "let a model reason before it answers, if its template has the choice", False)


ON_REQUEST = ("pca", "probe")  # these are made from the activations once --methods has named them
VECTORS = ("trained", "activation", "activation-matched", *ON_REQUEST, "refined")
BASELINES = ("contrast", "prompted", "vector-and-prompt", "random", "unsteered")


def _method_names(text: str) -> tuple[str, ...]:
    return tuple(map(values.one_of(*VECTORS, *BASELINES), text.split(",")))


def _by_class(metavar: str, help: str) -> Any:
    return setting(values.assignment, metavar, help, (), many=True)


@dataclass(frozen=True, kw_only=True)
class AnswerSettings(PromptSettings, DeviceSettings):
    """answers"""

    embedding_model: str | None = setting(
        values.model_name,
        "MODEL",
        f"for relevance and the fitted judges (default: {EMBEDDING_MODEL})",
    )
    ask: tuple[str, ...] = setting(
        values.request,
        "CLASS=TEXT",
        "the request for a style, for the `prompted` baseline and for refining (default: by its name). "
        "CLASS=@FILE reads a long one, such as a system prompt",
        default=(),
        many=True,
    )
    reset: bool = setting(None, None, "a flag that is left out takes its default, and not the run's value", False)

    @property
    def embedder(self) -> str:
        return self.embedding_model or EMBEDDING_MODEL


@dataclass(frozen=True, kw_only=True)
class ComparisonSettings(AnswerSettings):
    """comparison"""

    prompts: tuple[Path, ...] = setting(
        values.path,
        "PATH",
        "files with a prompt a line, named for their kind (subjective.txt, factual.txt), or a folder of them "
        "(default: those of the rows that are held out, or else the bundled ones)",
        default=(),
        many=True,
    )
    facts: Path | None = setting(
        values.path, "FILE", "a table of `question` and `answer`, to check that facts are kept (default: bundled)"
    )
    pairs: Path | None = setting(
        values.path, "FILE", "pairs of answers to measure log-odds on (default: those of DATA that no vector has seen)"
    )
    strengths: tuple[float | str, ...] | None = setting(
        values.strengths,
        "S,S",
        "the strengths to sweep, as 1,2,4, or as shares of the residual, 5%,10% (default: by each vector's size)",
        separator=",",
    )
    answer_only: bool = setting(None, None, "steer only the answer; `generate` then does the same", False)
    mode: str | None = setting(
        values.one_of("add", "ablate", "cap"),
        "{add,ablate,cap}",
        "with ablate or cap, test how well each vector removes the style that --system asks for (default: add)",
    )
    max_new_tokens: int | None = setting(values.positive_int, "N", f"of an answer (default: {ANSWER_TOKENS})")
    against: tuple[Path, ...] = setting(values.path, "OTHER_RUN", "add that run's trained vectors", (), many=True)
    vector: tuple[str, ...] = setting(
        values.assignment,
        "LABEL=FILE",
        "add someone else's vector, from safetensors or GGUF, as a method named after the file; may be repeated",
        default=(),
        many=True,
        repeats=True,
    )
    contrast: tuple[str, ...] = _by_class("CLASS=TEXT", "the `contrast` baseline's texts (default: the class names)")
    judge: tuple[str, ...] = setting(
        values.judge,
        "JUDGE",
        "combined, embedding, ngrams, vader, chat:MODEL, or a classifier's hub name or folder; the first chooses "
        "(default: combined embedding)",
        default=(),
        many=True,
    )
    judge_labels: tuple[str, ...] = _by_class("CLASS=LABEL", "a judge's label for a class (default: its name)")
    toward: tuple[str, ...] = setting(
        values.label, "CLASS", "steer only toward these (default: all but a model-written neutral one)", (), many=True
    )
    methods: tuple[str, ...] | None = setting(
        _method_names,
        "M,M",
        f"some of {', '.join(VECTORS + BASELINES)} (default: all but {' and '.join(ON_REQUEST)}). "
        "For `run`, `activation` "
        "alone skips training, and all baselines are compared unless some are named",
        separator=",",
    )

    @property
    def judges(self) -> tuple[str, ...]:
        return self.judge or DEFAULT_JUDGES

    @property
    def answer_tokens(self) -> int:
        return self.max_new_tokens or ANSWER_TOKENS

    def compares(self, method: str) -> bool:
        return not self.methods or method in self.methods
