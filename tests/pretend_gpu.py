"""A second device on a machine that has none, to find tensors that are made on the wrong one.

The arithmetic is the CPU's. Memory that was put on "cuda" is marked, and mixing it with the host's fails as it does on
a GPU.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", 0)


def is_on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "is_on_gpu", False)


def marked(result, on_gpu=True):
    with torch._C.DisableTorchFunction():
        for tensor in tensors_in(result):
            tensor.untyped_storage().is_on_gpu = on_gpu
    return result


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


class PretendGpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__" and is_on_gpu(args[0]):
            answers = {"device": GPU, "is_cpu": False}
            if (field := getattr(function.__self__, "__name__", "")) in answers:
                return answers[field]
        if name in ("to", "cpu"):
            return self._moved(args[0], ["cpu"] if name == "cpu" else args[1:], kwargs)
        if kwargs.get("device") is not None:
            on_gpu = torch.device(kwargs["device"]).type == "cuda"
            return marked(function(*args, **{**kwargs, "device": "cpu"}), on_gpu)

        tensors = tensors_in((args, kwargs))
        if not any(map(is_on_gpu, tensors)):
            return function(*args, **kwargs)
        if name in ("__getitem__", "__setitem__") and is_on_gpu(args[0]):  # indices may come from the host
            tensors = tensors_in(args[2:])
        if name == "numpy" or any(tensor.ndim and not is_on_gpu(tensor) for tensor in tensors):
            raise WrongDevice(f"{name} met tensors on two devices")
        return marked(function(*args, **kwargs))

    def _moved(self, tensor, args, kwargs):
        on_gpu, dtype = is_on_gpu(tensor), tensor.dtype
        for value in (*args, kwargs.get("device"), kwargs.get("dtype")):
            if isinstance(value, Tensor):
                on_gpu, dtype = is_on_gpu(value), value.dtype
            elif isinstance(value, torch.dtype):
                dtype = value
            elif isinstance(value, str | torch.device):
                on_gpu = torch.device(value).type == "cuda"
        return marked(tensor.to(dtype, copy=kwargs.get("copy", False) or on_gpu != is_on_gpu(tensor)), on_gpu)


class WrongDevice(BaseException):
    """No `except Exception` may take it for a reason to fall back."""
