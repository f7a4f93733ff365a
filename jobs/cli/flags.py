"""Flags that several commands share. One that is left out is None, so that an existing run can supply its value."""

import math
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path

from jobs.corpus import add_corpus_flags, add_selection_flags
from jobs.corpus.flags import positive_int

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def add_job_flags(parser: ArgumentParser) -> None:
    """For the commands that fill a run."""
    add_corpus_flags(parser)
    parser.add_argument("--out", type=Path, metavar="RUN", help="the run's folder: new, empty, or a run to resume")
    parser.add_argument("--config", type=Path, metavar="FILE.toml", help="read flags from a file")
    add_selection_flags(parser)
    add_model_flags(parser, default=DEFAULT_MODEL)
    add = parser.add_argument_group("vectors").add_argument
    add("--layers", type=layer_list, metavar="N,N", help="0-based blocks (default: three, at 60%% of the depth)")
    add("--recipe", choices=("fast", "paper"), help="the start context and the optimiser's settings (default: fast)")
    add = parser.add_argument_group("workers").add_argument
    add("--batch-tokens", type=positive_int, metavar="N", help="tokens in a batch (default: by device)")
    add("--workers", type=positive_int, metavar="N", help="processes to start here (default: one for each GPU)")
    add("--shard", type=shard, metavar="I/N", help="do only part I, from 0, of N")
    add("--zero3", action="store_true", help="shard the model among the workers, with DeepSpeed")


def add_training_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("training").add_argument
    add("--max-loss", type=positive_float, metavar="X", help="keep sentences whose loss is under X nats (default: 5)")
    add("--max-steps", type=positive_int, metavar="N", help="for one sentence (default: 100, or 400 for `paper`)")


def add_recording_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("activations").add_argument
    add("--pooling", choices=("last", "mean"), help="a sentence's last token or the mean of all (default: last)")
    add("--activation-limit", type=positive_int, metavar="N", help="average N sentences of the whole corpus")


def add_model_flags(parser: ArgumentParser, default: str) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model", type=model_name, help=f"a hub name or a folder (default: {default})")
    add("--revision", help="a branch, tag or commit of a hub model")
    add("--dtype", type=dtype, metavar="{fp32,bf16,fp16}", help="default: bf16 on CUDA, fp32 elsewhere")
    add_device_flags(parser)


def add_device_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("device").add_argument
    add("--device", help="cpu, cuda, cuda:N or mps (default: the best that is here)")
    add("--device-map", choices=("auto",), help="spread the model over all devices, in one process")
    add("--trust-remote-code", action="store_true", help="let the code that comes with a model run")


def add_prompt_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("prompt").add_argument
    add("--prompt-template", metavar="alpaca|none|FILE", help="FILE holds {prompt} (default: the chat template)")
    add("--system", metavar="TEXT", help="a system prompt")


def model_name(text: str) -> str:
    """A folder's name is made absolute, so that its runs and vectors work from anywhere."""
    return str(Path(text).resolve()) if Path(text).exists() else text


def dtype(text: str) -> str | None:
    if text not in ("auto", *SHORT_DTYPES, *SHORT_DTYPES.values()):
        raise ArgumentTypeError(f"{text!r} is not one of {', '.join(SHORT_DTYPES)}")
    return None if text == "auto" else SHORT_DTYPES.get(text, text)


def layer_list(text: str) -> list[int]:
    try:
        return sorted({int(layer) for layer in text.split(",")})
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a list of layers such as 17,18,19") from None


def shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise ArgumentTypeError(f"{text!r} is not I/N with I from 0 to N-1, such as 0/4")
    return int(index), int(count)


def finite_float(text: str) -> float:
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a finite number")


def positive_float(text: str) -> float:
    if (value := finite_float(text)) <= 0:
        raise ArgumentTypeError(f"{text!r} is not above 0")
    return value
