"""The dtypes that a model may have, by name. Settings need these without torch."""

DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def dtype_name(dtype: object) -> str:
    """torch's own name, from a dtype or from any spelling of it."""
    name = str(dtype).lower().removeprefix("torch.")
    return DTYPE_NAMES.get(name, name)
