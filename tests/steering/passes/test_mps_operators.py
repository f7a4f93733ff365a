"""No test here has a Mac, so the operators that a GPU is given are held against torch's own table of those for MPS."""

from importlib.resources import files

import pytest
import torch
import yaml
from torch.utils._python_dispatch import TorchDispatchMode

import steering
import trainer
from steering.evaluation.answering import Answerer, Question
from tests.pretend_gpu import PretendGpu, is_on_gpu, tensors_in
from tests.steering.passes.test_devices import gpu_bytes, on_gpu  # noqa: F401
from tests.tiny import tiny_lm
from tests.trainer.test_engine import FEW

# torch picks these itself, by the real device.
CPU_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


@pytest.fixture(scope="module")
def missing_on_mps():
    table = files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    entries = {entry["func"].partition("(")[0]: entry for entry in yaml.load(table.read_text(), yaml.CSafeLoader)}

    def has_kernel(entry):
        backends = {name.strip() for names in entry.get("dispatch", ()) for name in names.split(",")}
        if "MPS" in backends or any(name.startswith("Composite") and "Nested" not in name for name in backends):
            return True
        if "structured_delegate" in entry:
            return has_kernel(entries[entry["structured_delegate"]])
        return not backends

    return {name for name, entry in entries.items() if not has_kernel(entry)}


class GpuOperators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(map(is_on_gpu, tensors_in(args))):
            self.names.add(operator.name().removeprefix("aten::"))
        return operator(*args, **kwargs or {})


def test_the_check_finds_an_operator_that_mps_lacks(missing_on_mps):
    with PretendGpu(), GpuOperators() as used:
        values = torch.zeros(2, device="cuda")
        values.put_(values.long(), values.clone())
    assert used.names & missing_on_mps == {"put_"}


@pytest.mark.usefixtures("gpu_bytes")
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_training_recording_answering_and_scoring_use_only_operators_that_mps_has(kind, missing_on_mps):
    lm = on_gpu(tiny_lm(kind))
    with PretendGpu(), GpuOperators() as used:
        list(trainer.train(lm, FEW, max_steps=2))
        style = steering.style_vectors(steering.record(lm, FEW, layers=[2]))["positive"]
        answerer = Answerer(lm, [2], None, None, 4)
        answerer.replies([Question(text, style.vector) for text, _ in FEW])
        answerer.decoder.losses([[1, 2]], [[3, 4]], [2], style.vector[None], answer_only=True)
        list(steering.score(lm, ["the soup was awful"], style))

    assert len(used.names) > 30
    assert {name for name in used.names & missing_on_mps if not name.startswith(CPU_ATTENTION)} == set()
