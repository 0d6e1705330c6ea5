"""Set up .venv for the Makefile: `python3 scripts/environment.py [EXTRA...]`.

If the interpreter that runs this has torch, .venv sees its packages, and leaves them as they are. Only what is missing
is installed, so a machine that has everything needs no network.
"""

import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from importlib.util import find_spec
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("seqfuse needs Python 3.11 or later; choose one with `make PYTHON=python3.11 ...`")

import tomllib

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
TORCH_WITHOUT_GPU = "torch==2.13.0"


def requirements(extras: list[str]) -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = list(project["dependencies"])
    for extra in extras:
        for requirement in project["optional-dependencies"][extra]:
            if requirement.startswith("seqfuse["):
                wanted += requirements(requirement.removeprefix("seqfuse[").removesuffix("]").split(","))
            else:
                wanted.append(requirement)
    return list(dict.fromkeys(wanted))


def succeeds(*command: str | Path) -> bool:
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True).returncode == 0


def create(python: Path) -> None:
    """`--system-site-packages` would skip an active virtual environment, so a .pth file names the folders instead."""
    lines = [str(ROOT / "src")]
    if Path(sys.prefix).resolve() != VENV and (torch := find_spec("torch")) and torch.origin:
        installed = {*site.getsitepackages(), site.getusersitepackages(), str(Path(torch.origin).parent.parent)}
        lines += [f"import site; site.addsitedir({folder!r})" for folder in sys.path if folder in installed]
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(VENV)}))
    if not (python.exists() and packages.exists()):
        shutil.rmtree(python.parent, ignore_errors=True)  # its links may point to another Python
        venv.create(VENV, symlinks=True)
    (packages / "seqfuse-checkout.pth").write_text("\n".join(lines) + "\n")
    if not succeeds(python, "-c", "import pip"):
        subprocess.run([python, "-m", "ensurepip"], check=True, stdout=subprocess.DEVNULL)


def main(extras: list[str]) -> None:
    python = VENV / "bin" / "python"
    create(python)
    wanted = requirements(extras)
    has_torch = succeeds(python, "-c", "from importlib.util import find_spec; assert find_spec('torch')")
    if not has_torch and not succeeds("nvidia-smi", "-L"):
        wanted.append(TORCH_WITHOUT_GPU)
    print(f"Setting up {VENV}; the first time may take a few minutes.", file=sys.stderr)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *wanted], check=True)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except subprocess.CalledProcessError as error:
        sys.exit(f"could not set up {VENV}: `python -m {error.cmd[2]}` failed; its message is above")
