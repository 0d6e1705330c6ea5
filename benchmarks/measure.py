"""Takes measurements anew, into benchmarks/data/, from which pages.py writes the tables of docs/benchmarks.md.

python benchmarks/measure.py NAME... [--into FOLDER]      such as suite-gpu; "gpu" stands for all of those

Each command has a process of its own. A job also has empty caches, so that its start-up is a first-time user's.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from seqfuse.bench import jobs, loops, record

QUICK = "--both --seconds 0.03"
DTYPES = ("float32", "float16", "bfloat16")
CACHES = ("SEQFUSE_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
WITH_PRODUCTS = [name for name in loops.named(()) if name not in ("min_gru", "one_pole")]
FOR_CPUS = [name for name in loops.named(()) if name not in ("imagine", "tacotron")]
COMMANDS = {
    "jobs-gpu": [f"bench jobs {name} --seconds 0" for name in jobs.named(())],
    "suite-gpu": [f"bench suite --dtype {dtype} {QUICK}" for dtype in DTYPES],
    "loops-gpu": [f"bench loops {name} --compiled --peer-steps 64 {QUICK}" for name in loops.named(())],
    "loops-exact-gpu": [f"bench loops {name} --no-tf32 --peer-steps 64 {QUICK}" for name in WITH_PRODUCTS],
    "loops-autocast-gpu": [f"bench loops {name} --dtype bfloat16 --peer-steps 64 {QUICK}" for name in WITH_PRODUCTS],
    "calls-gpu": [
        f"bench {words} --both --seconds 0.1"
        for words in (
            "lstm 4 1 128 8",
            "lstm 4 3 128 8 --bidirectional",
            "lstm 1 1 128 8",
            "cell lstm 128 1",
            "cell gru 256 32",
        )
    ],
    "shapes-gpu": [
        f"bench {words} {QUICK}"
        for words in (
            "lstm 100 1 1024 16 --input 512 --projection 512 --dtype float16",
            "lstm 100 1 2048 32 --input 640 --projection 640 --dtype float16",
            "lstm 100 1 128 64 --input 32 --no-tf32",
            "gru 100 1 512 16 --no-tf32",
        )
    ],
    "attention-gpu": [
        f"bench attention {sizes} --dtype float16 {QUICK}" for sizes in ("32 128 384 12", "1 64 512 8", "16 512 768 12")
    ],
    "linear-gpu": [f"bench linear --activation gelu --dtype float16 {QUICK}"],
    "ladder-gpu": ["ladder --seconds 0.03"],
    "stream-gpu": [
        f"bench stream lstm {sizes} --layers 3 --weights int8 --dtype float16 --seconds 0.03"
        for sizes in ("384 50 3520", "1024 50 2048")
    ],
    "opencl-gpu": [
        f"bench lstm 300 1 {sizes} --input 64 --bidirectional --device opencl --dtype float16 --seconds 0.03"
        for sizes in ("128 1", "128 32", "256 1", "512 1")
    ],
    # Set OMP_NUM_THREADS: 1 for the last, else 2.
    "suite-cpu": ["bench suite --device cpu --both --seconds 1"],
    "loops-cpu": [f"bench loops {name} --device cpu --both --seconds 1" for name in FOR_CPUS],
    "stream-cpu": ["bench stream --device cpu", "bench stream --device cpu --weights int8"],
}


def run(command: str) -> list[record.Measurement]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "rows.json")
        environment = os.environ | dict.fromkeys(CACHES if command.startswith("bench jobs") else (), folder)
        subprocess.run(
            [sys.executable, "-m", "seqfuse", *command.split(), "--output", file], env=environment, check=True
        )
        return record.load(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="+", choices=[*COMMANDS, "gpu"])
    parser.add_argument("--into", type=Path, default=Path(__file__).parent / "data")
    options = parser.parse_args()
    for name, commands in COMMANDS.items():
        if {name, name.rpartition("-")[2]} & {*options.names}:
            rows = [row for command in commands for row in run(command)]
            (options.into / f"{name}.json").write_text(record.dumps(rows))


if __name__ == "__main__":
    main()
