"""Loading a model from the Hugging Face hub or a folder, with errors that name the cause."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import errors as hub
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.utils import cached_file, find_adapter_config_file

from steering.errors import InputError
from steering.model import architecture
from steering.model.devices import choose_device, choose_dtype
from steering.model.dtype_names import dtype_name
from steering.model.language_model import LanguageModel
from steering.model.memory import free_bytes, is_out_of_memory
from steering.model.start import plain_residuals

DEQUANTISED = ("fp8", "mxfp4")  # their kernels come from the hub, and pass no gradient
MEMORY_ADVICE = "Use --dtype bf16 for half of float32's size, --device-map auto to spread it, or --zero3 to shard it."


@torch.inference_mode(False)  # weights made in that mode could pass no gradient
def load(
    name: str | os.PathLike[str],
    *,
    revision: str | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    device_map: str | dict[str, Any] | None = None,
    trust_remote_code: bool = False,
) -> LanguageModel:
    """Load a frozen model with its tokenizer.

    Args:
        name: A hub name, or a saved model's folder.
        revision: A branch, tag or commit of a hub model.
        device: "cpu", "cuda", "cuda:N" or "mps". By default, the best that is here.
        dtype: "fp32", "bf16", "fp16", or torch's own dtype or name. By default, bf16 on CUDA and fp32 elsewhere.
        device_map: As in transformers: "auto" spreads the model over all devices.
        trust_remote_code: Whether the code that comes with a model may run.
    """
    name = os.path.expanduser(name)  # noqa: PTH111, since a Path would rewrite a hub name
    chosen_device = choose_device(device)
    chosen_dtype = choose_dtype(dtype, chosen_device)
    config = load_config(name, revision=revision, trust_remote_code=trust_remote_code)
    source: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
    quantisation = getattr(config, "quantization_config", None) or {}
    if quantisation.get("quant_method") in DEQUANTISED:
        quantisation["dequantize"] = True
    with explaining_load_errors(name, revision):
        tokenizer = load_tokenizer(name, **source)
        if not tokenizer("a", add_special_tokens=False).input_ids:  # transformers makes up an empty one
            raise InputError(f"{name} has no tokenizer files. Save the model's tokenizer beside its weights.")
        model_class = architecture.auto_class(config, name)
        placement: Any = device_map
        if device_map is None and not is_deepspeed_zero3_enabled():
            weight_count = _weight_count(model_class, config, trust_remote_code)
            _require_room(name, weight_count, chosen_dtype, chosen_device)
            placement = {"": chosen_device}  # straight onto the device, with no whole copy on the host
        # The hub's kernels need the network, and those for inference may have no backward pass.
        model, report = model_class.from_pretrained(
            name,
            config=config,
            dtype=chosen_dtype,
            device_map=placement,
            use_kernels=False,
            output_loading_info=True,
            **source,
        )
        missing = sorted(report["missing_keys"])
        if missing:  # transformers would leave them random
            raise InputError(f"{name} lacks some weights, such as {missing[0]}. Name a whole text-generating model.")
        if placement is None:  # ZeRO-3 places the weights, but not the buffers
            model.to(chosen_device)
    lm = LanguageModel(model.requires_grad_(False), tokenizer)
    if chosen_dtype == torch.float16 and placement is not None:
        _require_finite(lm)
    return lm


def _require_finite(lm: LanguageModel) -> None:
    """Refuse a model whose residuals pass the range of fp16 on any text, as some models' do."""
    if not plain_residuals(lm, [lm.depth - 1]).isfinite().all():
        raise InputError(f"The numbers of {lm.name} overflow in fp16, even on plain text. Use --dtype bf16 or fp32.")


def load_tokenizer(name: str, *, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    # Mistral's own back end has no chat template to read, and cannot keep control tokens as text.
    options = {"revision": revision, "trust_remote_code": trust_remote_code, "mistral_format": False}
    tokenizer = AutoTokenizer.from_pretrained(name, **options)
    if not tokenizer.chat_template:  # a multimodal model may have it only in its processor's file
        optional = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        path = cached_file(name, "chat_template.json", revision=revision, **optional)
        if path:
            tokenizer.chat_template = json.loads(Path(path).read_bytes()).get("chat_template")
    return tokenizer


def load_config(name: str, *, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    """Load only the config, so that settings can be checked before any weight is fetched."""
    if name.lower().endswith((".gguf", "-gguf")):
        raise InputError(f"{name} is in llama.cpp's GGUF format. Name the hub model that it was made from.")
    try:
        if Path(name).exists() and not Path(name, "config.json").is_file():
            raise InputError(f"{name} is not a folder with a config.json. Name a saved model's folder, or a hub model.")
        with explaining_load_errors(name, revision):
            config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
    except InputError:
        _refuse_adapter(name, revision)
        raise
    architecture.auto_class(config, name)  # raises for a model that does not generate text
    return config


def _refuse_adapter(name: str, revision: str | None) -> None:
    with suppress(OSError, hub.HFValidationError):
        if find_adapter_config_file(name, revision=revision):
            raise InputError(
                f"{name} is a PEFT adapter, such as a LoRA, and not a whole model. Merge it with peft's "
                "`AutoPeftModelForCausalLM.from_pretrained(ADAPTER).merge_and_unload().save_pretrained(DIR)`, save the "
                "tokenizer there too, and name DIR."
            )


def cached_commit(name: str, revision: str | None) -> str | None:
    """Return the hub commit that `load_config` just read, which pins the weights for good. A folder has none."""
    if Path(name).exists():
        return None
    path = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(path).parent.name if isinstance(path, str) else None


def _weight_count(model_class: Any, config: Any, trust_remote_code: bool) -> int:
    quantisation = getattr(config, "quantization_config", None)
    if quantisation and not quantisation.get("dequantize"):
        return 0  # its size does not follow from its shape
    with torch.device("meta"):
        return model_class.from_config(config, trust_remote_code=trust_remote_code).num_parameters()


def _require_room(name: str, weights: int, dtype: torch.dtype, device: torch.device) -> None:
    needed = weights * dtype.itemsize
    free = free_bytes(device)
    if needed > free:
        raise InputError(
            f"{name} has {weights / 1e9:.1f} billion weights, which take {needed / 1e9:.1f} GB in {dtype_name(dtype)}, "
            f"and {device} has {free / 1e9:.1f} GB free. {MEMORY_ADVICE}"
        )


@contextmanager
def explaining_load_errors(name: str, revision: str | None) -> Iterator[None]:
    """Turn a failure to fetch or load this model into its cause and cure."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise InputError(_explain(error, name, revision)) from error
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"{name} does not fit in memory. {MEMORY_ADVICE}") from error


def _explain(error: BaseException, name: str, revision: str | None) -> str:
    causes = []
    cause: BaseException | None = error
    while cause is not None:
        causes.append(cause)
        cause = cause.__cause__ or cause.__context__
    for cause in reversed(causes):  # the hub's own answer says the most
        if isinstance(cause, hub.HfHubHTTPError) and cause.response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
            return f"The hub's rate limit keeps {name} back. Wait some minutes, or log in with `hf auth login`."
        if isinstance(cause, hub.GatedRepoError):
            return f"{name} is gated. Ask for access at huggingface.co/{name}, then log in with `hf auth login`."
        if isinstance(cause, hub.RevisionNotFoundError):
            return f"{name} has no revision {revision!r}. Name one of its branches, tags or commits."
        if isinstance(cause, hub.RepositoryNotFoundError | hub.HFValidationError):
            return f"{name} is neither a folder nor a hub model. Check the name; for a private one, `hf auth login`."
        if isinstance(cause, hub.LocalEntryNotFoundError):
            return (
                f"{name} is not a folder or in the cache, and the hub did not give it. Check the name and the "
                "network; for a gated model, ask for access and log in with `hf auth login`."
            )
    if "trust_remote_code" in str(error):
        return f"{name} comes with its own code. Read that code, and pass --trust-remote-code to let it run."
    reason = str(error).strip().partition("\n")[0]
    return f"Cannot load {name}: {reason} Check that its files are whole and that transformers is new enough."
