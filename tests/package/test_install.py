"""A wheel and a git URL each give a package that works outside the checkout, with no compiler."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_in(package):
    return {file.relative_to(package) for file in package.rglob("*.*") if file.suffix != ".pyc"}


def wheel(checkout):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", checkout / "dist", checkout)
    (built,) = (checkout / "dist").glob("*-py3-none-any.whl")
    return built


def git_url(checkout):
    git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "--message", "Everything"]):
        run(*git, *step)
    return f"git+{checkout.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_is_whole_and_runs(source, tmp_path):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    shutil.copytree(ROOT / "src", checkout / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, checkout)
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, source(checkout))
    assert files_in(site / "seqfuse") == files_in(checkout / "src" / "seqfuse")
    shutil.rmtree(checkout)

    environment = os.environ | {"PYTHONPATH": str(site), "PATH": "", "SEQFUSE_CACHE_DIR": str(tmp_path / "cache")}
    outside = {"cwd": tmp_path, "env": environment}
    assert run(sys.executable, "-c", "import seqfuse; print(seqfuse.__file__)", **outside).startswith(str(site))
    command = [site / "bin" / "seqfuse"] if source is wheel else [sys.executable, "-m", "seqfuse"]
    arguments = ["bench", "suite", "tts", "--backward", "--device", "cpu", "--seconds", "0", "--json"]
    (row,) = json.loads(run(*command, *arguments, **outside))
    assert (row["name"], row["path"]) == ("tts", "cpu")
