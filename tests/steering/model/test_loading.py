import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest
import torch
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, PreTrainedModel

import steering
import trainer
from steering import InputError
from steering.evaluation.encoders import load_embedder
from steering.model.loading import explaining_load_errors
from tests.tiny import SENTENCES, save, tiny_lm, tiny_model, tiny_tokenizer


@pytest.fixture
def folder(model_dir, tmp_path):
    return shutil.copytree(model_dir, tmp_path / "model")


def test_a_loaded_model_is_frozen_and_in_the_dtype_asked_for(model_dir):
    lm = steering.load(model_dir, device="cpu")
    assert (lm.model.dtype, lm.model.training, lm.name) == (torch.float32, False, str(model_dir))
    assert not any(weight.requires_grad for weight in lm.model.parameters())
    assert steering.load(model_dir, dtype="bfloat16").model.dtype == torch.bfloat16


@pytest.mark.parametrize("options", [{"device": "cuda:99"}, {"device": "tpu"}, {"device": "cpu:x"}, {"dtype": "int4"}])
def test_an_unknown_device_or_dtype_is_refused_with_the_choices(model_dir, options):
    with pytest.raises(InputError, match="Choose from"):
        steering.load(model_dir, **options)


def test_a_model_too_large_for_memory_gets_its_size_and_the_ways_out_before_any_weight_is_read(tmp_path):
    LlamaConfig(hidden_size=65536, intermediate_size=262144, num_hidden_layers=64).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"4402\.2 billion weights.*GB.*--dtype.*--device-map.*--zero3"):
        steering.load(tmp_path)


@pytest.mark.parametrize("load", [steering.load, lambda name: load_embedder(str(name), torch.device("cpu"))])
def test_weights_go_straight_to_their_device_and_no_hub_kernel_is_fetched(model_dir, load, monkeypatch):
    asked, original = {}, PreTrainedModel.from_pretrained.__func__
    noting = classmethod(lambda kind, *args, **options: asked.update(options) or original(kind, *args, **options))
    monkeypatch.setattr(PreTrainedModel, "from_pretrained", noting)
    load(model_dir)
    assert asked["use_kernels"] is False and list(asked["device_map"]) == [""]


def test_a_folder_whose_only_tokenizer_file_is_sentencepieces_loads(folder):
    import sentencepiece

    for file in folder.glob("tokenizer*"):
        file.unlink()
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    with (folder / "tokenizer.model").open("wb") as file:
        texts = (text for text, _ in SENTENCES)
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=texts, model_writer=file, model_type="bpe", vocab_size=60, minloglevel=2
        )
    lm = steering.load(folder)
    assert lm.tokenizer.decode(lm.encode(["the soup was great"])[0]) == "the soup was great"


@pytest.mark.parametrize(("configured", "first"), [(0, "<s>"), (None, "</s>"), (40, "</s>"), (50256, "</s>")])
def test_a_tokenizer_with_no_bos_takes_the_configs_if_that_is_a_control_token(configured, first):
    lm = steering.LanguageModel(tiny_model("qwen2", bos_token_id=configured), tiny_tokenizer(bos_token=None))
    assert lm.tokenizer.decode(lm.first_token()) == first


def test_a_gguf_file_gets_the_advice_to_name_its_hub_model(tmp_path):
    (tmp_path / "model.Q4.gguf").write_bytes(b"GGUF")
    with pytest.raises(InputError, match="hub model that it was made from"):
        steering.load(tmp_path / "model.Q4.gguf")


@pytest.mark.parametrize(
    ("pattern", "cause"), [("config.json", "config.json"), ("*.safetensors", "Cannot load"), ("tokenizer*", "okenizer")]
)
def test_a_folder_that_lacks_a_file_is_refused(folder, pattern, cause):
    for file in folder.glob(pattern):
        file.unlink()
    with pytest.raises(InputError, match=cause):
        steering.load(folder)


def test_torn_weights_are_refused(folder):
    os.truncate(folder / "model.safetensors", 1000)
    with pytest.raises(InputError, match="files are whole"):
        steering.load(folder)


def test_a_checkpoint_with_no_output_head_is_refused_and_not_filled_with_random_weights(lm, folder):
    lm.model.model.save_pretrained(folder)
    with pytest.raises(InputError, match=r"lacks.*lm_head"):
        steering.load(folder)


def test_a_models_own_code_runs_only_when_trusted(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    mark = tmp_path / "ran"
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"open({str(mark)!r}, 'w').close()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="--trust-remote-code"):
        steering.load(folder)
    assert not mark.exists()
    assert type(steering.load(folder, trust_remote_code=True).model).__name__ == "OwnModel"
    assert mark.exists()


class Hub(BaseHTTPRequestHandler):
    """Refuses as the hub does, with the error code that the path names."""

    def do_HEAD(self):
        code = next(code for code in ("GatedRepo", "RepoNotFound", "RevisionNotFound") if code in self.path)
        self.send_response(403 if code == "GatedRepo" else 404)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


def test_a_gated_or_unknown_model_or_revision_names_its_cause_and_cure(tmp_path):
    script = """
from jobs.cli import main
for model in ("GatedRepo", "RepoNotFound", "RevisionNotFound", "not/a/name"):
    assert main(["train", "--model", f"owner/{model}", "--revision", "v9", "--out", "run"]) == 2
"""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        local = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "home")}
        env = {**os.environ, **local, "HF_HUB_OFFLINE": "0", "HF_TOKEN": "", "NO_PROXY": "127.0.0.1"}
        done = subprocess.run([sys.executable, "-c", script], env=env, cwd=tmp_path, capture_output=True, text=True)
        hub.shutdown()
    assert done.returncode == 0, done.stderr
    gated, unknown, revision, misspelt = (line for line in done.stderr.splitlines() if line.startswith("error: "))
    assert "is gated" in gated and "hf auth login" in gated
    assert "neither a folder nor a hub model" in unknown and "neither a folder nor a hub model" in misspelt
    assert "no revision 'v9'" in revision
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("dtype", ["bf16", "bfloat16", torch.bfloat16])
def test_a_dtype_may_be_spelled_as_the_flag_or_as_torch_does(dtype, model_dir):
    assert steering.load(model_dir, device="cpu", dtype=dtype).model.dtype == torch.bfloat16


def test_a_rate_limit_is_named_and_not_taken_for_a_missing_file():
    refusal = httpx2.Response(429, request=httpx2.Request("HEAD", "http://127.0.0.1/owner/model"))
    with pytest.raises(InputError, match="rate limit"), explaining_load_errors("owner/model", None):
        raise LocalEntryNotFoundError("not in the cache") from HfHubHTTPError("too many", response=refusal)


def test_a_gpu_whose_driver_is_too_old_is_refused_with_that_cause(model_dir, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="driver may be too old"):
        steering.load(model_dir)
    assert steering.load(model_dir, device="cpu").device.type == "cpu"


def in_fp8(name, weight):
    if not name.endswith("_proj.weight"):
        return {name: weight}
    return {name: (2 * weight).to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.full((1, 1), 0.5)}


def in_mxfp4(name, weight):
    """Every weight of the experts becomes 1/16: code 2 stands for 1, and the scale is 2 ** (123 - 127)."""
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}
    shape = (len(weight), weight.shape[2], weight.shape[1] // 32)
    blocks, scales = torch.full((*shape, 16), 0x22, dtype=torch.uint8), torch.full(shape, 123, dtype=torch.uint8)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}


@pytest.mark.parametrize(
    ("method", "quantised", "shape"),
    [("fp8", in_fp8, {}), ("mxfp4", in_mxfp4, {"kind": "gpt_oss", "num_local_experts": 4, "head_dim": 16})],
)
def test_a_checkpoint_whose_kernels_pass_no_gradient_is_dequantised(method, quantised, shape, tmp_path, caplog):
    lm = tiny_lm(**shape)
    save(lm, tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    weights = {name: own for item in stored.items() for name, own in quantised(*item).items()}
    save_file(weights, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": {"quant_method": method}}
    (tmp_path / "config.json").write_text(json.dumps(config))

    loaded = steering.load(tmp_path, device="cpu")

    assert "dequantiz" not in caplog.text  # transformers says so when it falls back by itself, as it does on a CPU
    for name, weight in loaded.model.state_dict().items():
        expected = torch.full_like(weight, 1 / 16) if f"{name}_blocks" in weights else stored[name]
        torch.testing.assert_close(weight, expected, rtol=0.07, atol=2e-3)
    assert len(list(trainer.train(loaded, SENTENCES[:2], max_steps=1))) == 2
