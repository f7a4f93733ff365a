"""What submission checks and writes. None of this needs SLURM."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import jobs
from jobs.cli.submit import KINDS
from jobs.settings.config import settings_from
from jobs.slurm.options import limit_seconds
from jobs.slurm.submission import fetch_model
from steering import InputError
from tests.tiny import tiny_lm


@pytest.fixture(autouse=True)
def no_slurm(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.fixture
def dry_run(stylevec, job, run):
    def submit(*options, flags=(), command="train", status=0):
        outcome = stylevec("submit", "--dry-run", *options, "--", command, *job, "--out", run, *flags, status=status)
        assert not run.exists()
        return outcome

    return submit


def directives(script):
    return re.findall(r"^#SBATCH (.*)", script, re.MULTILINE)


def test_a_dry_run_prints_a_script_with_sbatchs_own_options(dry_run, run):
    known = ["-p", "gpu", "--account=lab", "-N2", "--time", 30, "--gres", "gpu:a100:4", "--mem", "64G"]
    others = ["--qos", "high", "--exclusive", "-C", "a100|h100", "--comment=two words"]
    script = dry_run(*known, *others, "--setup", "module load cuda", "--setup", "ulimit -n 4096").out

    assert directives(script) == [
        "--job-name=stylevec-train",
        "--partition=gpu",
        "--account=lab",
        "--time=30",
        "--nodes=2",
        "--mem=64G",
        "--gres=gpu:a100:4",
        "--ntasks-per-node=4",
        "--cpus-per-task=4",
        f"--output={run}/slurm/%j.log",
        "--open-mode=append",
        "--requeue",
        "--signal=B:USR1@120",
        "--qos high",
        "--exclusive",
        '-C "a100|h100"',
        '--comment="two words"',
    ]
    assert "\nmodule load cuda\nulimit -n 4096\n" in script
    subprocess.run(["/bin/bash", "-n"], input=script, text=True, check=True)


@pytest.mark.parametrize(
    ("options", "flags", "tasks"),
    [
        ([], [], "--ntasks-per-node=1"),
        (["--gpus-per-node", "a100:2,v100:1"], [], "--ntasks-per-node=3"),
        (["--gres", "tmp:100,gpu:a100"], [], "--ntasks-per-node=1"),
        (["--gpus", 8], [], "--ntasks-per-gpu=1"),
        (["--gpus-per-node", 4], ["--device-map", "auto"], "--ntasks-per-node=1"),
        ([], ["--workers", 3], "--ntasks-per-node=3"),
        (["--gres", "gres/gpu:2"], [], "--ntasks-per-node=2"),
        (["--gpus", 8, "--gpus-per-task", 1], [], "--ntasks=8"),
        (["--nodes", 2, "--gres=gpu:4", "--gpus-per-task=a100:1"], [], "--ntasks=8"),
        (["--nodes", 3, "--tres-per-task=gres/gpu=1"], [], "--ntasks=3"),
        (["--gpus-per-socket", 2, "--sockets-per-node", 2], [], "--ntasks-per-node=4"),
        (["--gpus-per-node", 4, "-n", 2], [], "--ntasks=2"),
    ],
)
def test_tasks_follow_the_gpus_unless_the_user_says_otherwise(options, flags, tasks, dry_run):
    assert [line for line in directives(dry_run(*options, flags=flags).out) if "ntasks" in line] == [tasks]


@pytest.mark.parametrize(
    ("options", "lines"),
    [
        ([], []),
        (["--gpus-per-node", 2], ["--cpus-per-task=4", "--mem=65536M"]),
        (["--gpus", 2], ["--cpus-per-gpu=4", "--mem-per-gpu=32768M"]),
        (["--gpus", 2, "-c8", "--mem-per-cpu", "2G"], ["--mem-per-cpu 2G"]),
        (["--gres", "gpu", "--cpus-per-gpu=2", "--mem", "8G"], ["--mem=8G", "--cpus-per-gpu=2"]),
    ],
)
def test_each_gpu_gets_cores_and_memory_unless_the_user_says_otherwise(options, lines, dry_run):
    assert [line for line in directives(dry_run(*options).out) if line.startswith(("--cpus", "--mem"))] == lines


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="this torch has CUDA")
@pytest.mark.parametrize("gpus", ["--gpus=1", "--gres=gpu", "--gpus-per-task=1", "SBATCH_GPUS_PER_NODE"])
def test_a_job_with_gpus_names_cuda_and_needs_a_torch_that_has_it(gpus, stylevec, job, run, monkeypatch):
    if not gpus.startswith("-"):
        monkeypatch.setenv(gpus, "2")
    words = [*[gpus] * gpus.startswith("-"), "--", "train", *job[:3], "--out", run]
    outcome = stylevec("submit", "--dry-run", *words)
    assert "--device cuda" in outcome.out and "without CUDA" in outcome.err
    assert "without CUDA" in stylevec("submit", *words, status=2).err


def test_zero3_tasks_are_not_bound_to_one_gpu(dry_run):
    assert "--gpu-bind=none" in directives(dry_run("--gpus", 8, flags=["--zero3"]).out)


@pytest.mark.parametrize(
    ("tasks", "warning"), [(1, "2 tasks for 8 GPUs. Some GPUs will be idle"), (5, "share"), (4, None)]
)
def test_tasks_that_differ_from_the_gpus_get_a_warning(tasks, warning, dry_run):
    log = dry_run("--nodes", 2, "--gpus-per-node", 4, "--ntasks-per-node", tasks).err
    assert warning in log if warning else "tasks for" not in log


@pytest.mark.parametrize(("given", "line"), [("USR2@300", "USR2@300"), ("B:SIGUSR2", "USR2@120")])
def test_the_warning_signal_can_be_chosen(given, line, dry_run):
    script = dry_run("--signal", given).out
    assert f"--signal=B:{line}" in directives(script)
    assert re.search(r"^trap 'warned.*' USR2$", script, re.MULTILINE)


def test_an_array_counts_from_zero_and_keeps_its_throttle(dry_run):
    script = dry_run("--array", "1-8%2").out
    assert "--array=0-7%2" in directives(script)
    assert "\nshards=8\n" in script


@pytest.mark.parametrize(
    ("time", "seconds"),
    [("30", 1800), ("2:30", 150), ("1:02:03", 3723), ("1-2", 93600), ("1-0:3", 86580), ("0", None), ("INFINITE", None)],
)
def test_sbatchs_time_formats_are_read(time, seconds):
    assert limit_seconds(time) == seconds


@pytest.mark.parametrize(
    ("options", "flags", "complaint"),
    [
        (["--time", 2], [], "Give --time 4 or more"),
        (["--signal", "TERM@60"], [], "TERM only saves"),
        (["--array", "4"], [], "such as 0-7"),
        (["--array", "0-3"], ["--shard", "0/2"], "Leave out --shard"),
        (["--comment=a\n#SBATCH --exclusive"], [], "cannot hold the line break"),
        (["data.csv"], [], "go after `--`"),
        ([], ["--out", "a\nb"], "name another log with --output"),
        ([], ["--layers", 6], "Choose from 0 to 5"),
        ([], ["--text-column", "nowhere"], "nowhere"),
        ([], ["--limit", 1], "only one class"),
        ([], ["--device", "gpu"], "no device 'gpu'"),
        ([], ["--zero3", "--device-map", "auto"], "in one process"),
        ([], ["--no-such-flag"], "unrecognized arguments: --no-such-flag"),
    ],
)
def test_a_mistake_shows_at_submission(options, flags, complaint, dry_run):
    assert complaint in dry_run(*options, flags=flags, status=2).err


@pytest.mark.parametrize("words", [[], ["train", "--out", "run"], ["--", "status", "run"]])
def test_the_command_must_follow_two_dashes(words, stylevec):
    assert "stylevec submit --time 30 -- train" in stylevec("submit", *words, status=2).err


def test_a_setting_that_the_run_refuses_is_refused_at_submission(stylevec, reference):
    assert "--seed 0" in stylevec("submit", "--dry-run", "--", "train", "--out", reference, "--seed", 1, status=2).err


def test_a_login_node_needs_no_gpu(dry_run):
    assert "--device cuda" in dry_run(flags=["--device", "cuda"]).out


def test_without_slurm_the_error_points_to_a_dry_run(stylevec, job, run):
    assert "no sbatch here" in stylevec("submit", "--", "train", *job, "--out", run, status=2).err


def test_the_flags_of_a_comparison_are_checked_against_the_classes_of_a_run_to_come(dry_run, model_dir):
    flags = ["--embedding-model", model_dir, "--methods", "activation", "--contrast", "positive=yes"]
    assert "adds 96 vectors" in dry_run(command="run", flags=flags).err
    assert "names no class" in dry_run(command="run", flags=[*flags, "neutral=so-so"], status=2).err


def test_compare_gets_a_worker_for_each_gpu(stylevec, reference, model_dir):
    words = ["--dry-run", "--", "compare", reference, "--embedding-model", model_dir]
    assert "--ntasks-per-gpu=1" in directives(stylevec("submit", "--gpus", 2, *words).out)


def test_the_disk_estimate_is_near_what_the_run_takes(dry_run, reference, stylevec):
    [megabytes] = re.findall(r"adds 96 vectors, about ([\d.]+) MB", dry_run().err)
    [stored] = reference.glob("sentences/*")
    assert float(megabytes) * 1e6 == pytest.approx(stored.stat().st_size, rel=0.1)
    assert "adds 0 vectors" in stylevec("submit", "--dry-run", "--", "train", "--out", reference).err


def test_a_run_that_cannot_fit_on_the_disk_is_refused(dry_run, model_dir, tmp_path):
    wide = shutil.copytree(model_dir, tmp_path / "wide")
    config = (wide / "config.json").read_text()
    (wide / "config.json").write_text(config.replace('"hidden_size": 128', f'"hidden_size": {1 << 44}'))
    assert "Make room" in dry_run(flags=["--model", wide], status=2).err


def test_a_model_with_a_missing_shard_is_refused(tmp_path):
    lm = tiny_lm()
    lm.model.save_pretrained(tmp_path, max_shard_size="1MB")
    lm.tokenizer.save_pretrained(tmp_path)
    fetch_model(str(tmp_path))
    (last := max(tmp_path.glob("*.safetensors"))).unlink()
    with pytest.raises(InputError, match=last.name):
        fetch_model(str(tmp_path))


RECIPES = Path(jobs.__file__).parent / "recipes"


@pytest.mark.parametrize("corpus", ["yelp", "goemotions", "shakespeare"])
@pytest.mark.parametrize("command", ["train", "activations", "run"])
def test_the_papers_experiments_parse(command, corpus):
    args = settings_from(KINDS[command], RECIPES / f"{corpus}.toml")
    assert (args.data, args.out) == ((f"{corpus}:data/{corpus}",), Path("runs", corpus))
    assert (args.layers, args.recipe, args.max_chars) == ((18, 19, 20), "paper", 50)


@pytest.mark.parametrize("corpus", ["yelp", "goemotions", "shakespeare"])
def test_the_papers_experiments_pass_submissions_checks_on_their_corpora(corpus, data_dir, run, tmp_path, stylevec):
    tiny_lm(num_hidden_layers=32).model.config.save_pretrained(tmp_path / "model")
    words = ["train", f"{corpus}:{data_dir / corpus}", "--config", RECIPES / f"{corpus}.toml", "--out", run]
    [count] = re.findall(
        r"adds ([\d,]+)", stylevec("submit", "--dry-run", "--", *words, "--model", tmp_path / "model").err
    )
    assert 1000 < int(count.replace(",", "")) <= 6000


@pytest.mark.parametrize(
    ("options", "flags", "expected"),
    [
        (["--gpus-per-node", 4, "--ntasks-per-core=1"], [], {"--ntasks-per-node=4"}),
        (["--gpus", 2], ["--device-map", "auto"], {"--nodes=1", "--ntasks-per-node=1"}),
        (["--gpus", 8], ["--workers", 4], {"--nodes=2", "--ntasks-per-node=4"}),
    ],
)
def test_the_tasks_match_the_gpus(options, flags, expected, dry_run):
    assert expected <= set(directives(dry_run(*options, flags=flags).out))


@pytest.mark.parametrize(
    ("options", "flags", "warning"),
    [
        (["--gpus-per-node", 4], ["--workers", 2, "--device", "cuda"], "2 workers for 4 GPUs"),
        (["--gpus-per-node", 4], ["--device", "cuda:0"], "will be idle"),
        (["--gpus", 1], ["--device", "cpu"], "will be idle"),
        ([], ["--device", "cuda"], "asks for none"),
    ],
)
def test_a_job_that_would_waste_its_gpus_is_warned_of(options, flags, warning, dry_run):
    assert warning in dry_run(*options, flags=flags).err
