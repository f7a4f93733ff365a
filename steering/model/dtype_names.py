"""The dtypes that a model may have, by name. Settings need these without torch."""

DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def dtype_name(dtype: object) -> str:
    """Return torch's name for a dtype, or for any spelling of one."""
    name = str(dtype).lower().removeprefix("torch.")
    return DTYPE_NAMES.get(name, name)
