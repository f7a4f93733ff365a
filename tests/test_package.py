"""The package as a user gets it, and the rules of its imports."""

import ast
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.tiny import save, tiny_lm

ROOT = Path(__file__).parents[1]
STORED_RUN = "tests/fixtures/releases/b8c3723/finished"
STORED_VECTOR = f"{STORED_RUN}/styles/trained/positive.safetensors"


def run(*words, **options):
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_wheel_works_outside_the_checkout_beside_a_users_own_trainer_and_jobs(tmp_path):
    model_dir = save(tiny_lm(num_hidden_layers=2), tmp_path / "model")
    pip, env, home = [sys.executable, "-m", "pip"], tmp_path / "env", tmp_path / "home"
    run(*pip, "wheel", "--no-deps", "--no-build-isolation", "--no-index", "--wheel-dir", tmp_path, ROOT)
    [wheel] = tmp_path.glob("*.whl")
    assert {f"{name}/py.typed" for name in ("steering", "trainer", "jobs")} <= set(zipfile.ZipFile(wheel).namelist())
    venv.create(env)
    run(*pip, "--python", env / "bin/python", "install", "--no-deps", "--no-index", wheel)
    # The dependencies are borrowed. A path in a .pth file does not bring its own, so the checkout stays out of reach.
    [packages] = env.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run(env / "bin/python", "-c", "import jobs; print(jobs.__file__)", cwd=tmp_path).startswith(str(packages))

    (home / "jobs").mkdir(parents=True)
    for name in ("trainer.py", "steering.py", "jobs/__init__.py"):
        (home / name).write_text("raise SystemExit('the user`s own module ran')")
    assert run(env / "bin/stylevec", "--version", cwd=home).split() == wheel.name.split("-")[:2]
    small = ["--model", model_dir, "--embedding-model", model_dir, "--limit", 8, "--max-loss", 500, "--max-steps", 2]
    one_class = ["--layers", 0, "--toward", "positive", "--strengths", 1, "--max-new-tokens", 2]
    run(env / "bin/stylevec", "run", "--out", "run", *small, *one_class, cwd=home)
    assert "<html" in (home / "run/report.html").read_text()


def test_the_command_works_in_a_checkout_that_is_not_installed(tmp_path):
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "stylevec" not in package.name:
            (tmp_path / package.name).symlink_to(package)
    bare = [sys.executable, "-S", "-m", "jobs", "status", STORED_RUN]
    assert "sentences" in run(*bare, cwd=ROOT, env={"PYTHONPATH": str(tmp_path)})


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("from jobs.cli import build_parser; build_parser().format_help()", {"torch", "transformers"}),
        (f"from jobs.cli import main; assert main(['status', {STORED_RUN!r}]) == 0", {"torch"}),
        (f"from jobs.cli import main; assert main(['info', {STORED_VECTOR!r}]) == 0", {"transformers.generation"}),
        ("import jobs.compare.heat_map", {"matplotlib", "torch"}),
        ("from steering import *; from trainer import *; import benchmarks.speed", {"datasets", "deepspeed"}),
    ],
)
def test_heavy_imports_wait_until_they_are_needed(code, absent):
    loaded = run(sys.executable, "-c", f"{code}; import sys; print(*sys.modules)", cwd=ROOT).split()
    assert "steering" in loaded and not absent & set(loaded)


# From the top down. A module belongs to the longest name that fits it.
LEVELS = """
    jobs.__main__ jobs.cli jobs.slurm jobs.api jobs.study jobs.work jobs.compare jobs.run
    jobs.settings jobs.corpus jobs.sharing jobs.wording jobs trainer.__init__ trainer.refining trainer
    steering.evaluation steering.export steering steering.passes steering.model
    steering.errors steering.files steering.noise steering.progress steering.text_files
""".split()  # noqa: SIM905
SOURCES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts): ast.parse(file.read_text())
    for package in ("jobs", "steering", "trainer")
    for file in (ROOT / package).rglob("*.py")
}


def level(module):
    return LEVELS.index(max((name for name in LEVELS if f"{module}.".startswith(f"{name}.")), key=len))


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_a_folder_imports_only_those_below_it():
    pairs = [(module, name) for module, tree in SOURCES.items() for name in imports(tree)]
    own = [(module, name) for module, name in pairs if name.partition(".")[0] in LEVELS]
    leaves = level("steering.errors")
    assert own
    assert [(module, name) for module, name in own if level(name) < min(level(module), leaves)] == []
    assert not {name.partition(".")[0] for _, name in pairs} & {"tests", "benchmarks"}


def test_only_the_command_line_parses_arguments_and_prints():
    def talks(tree):
        names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        return "print" in names or any(name.startswith("argparse") for name in imports(tree))

    assert {LEVELS[level(module)] for module, tree in SOURCES.items() if talks(tree)} == {"jobs.cli"}
