"""Writes the tables of docs/benchmarks.md and the README from benchmarks/data/."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from measure import WITH_PRODUCTS

from seqfuse.bench import record, tables
from seqfuse.bench.record import Measurement, geometric_mean
from seqfuse.bench.tables import Table, figure, grouped

ROOT = Path(__file__).parents[1]

Rows = Sequence[Measurement]
Value = Callable[[Measurement], float | None]


def load(name: str) -> list[Measurement]:
    return record.load(ROOT / "benchmarks" / "data" / f"{name}.json")


def pair(rows: Rows, value: Value) -> str:
    """Inference / training. Of several rows in a pass, the geometric mean."""
    passes = grouped(sorted(rows, key=lambda row: row.backward), lambda row: row.backward)
    return " / ".join(filter(None, (figure(geometric_mean(map(value, own))) for own in passes.values())))


def by_name(name: str, columns: Mapping[str, Value], keep: Callable[[Measurement], bool] = lambda _: True) -> Table:
    rows = list(filter(keep, load(name)))
    body = [
        [label, ", ".join(dict.fromkeys(row.path for row in own)), *(pair(own, value) for value in columns.values())]
        for label, own in grouped(rows, lambda row: row.name).items()
    ]
    return Table(tables.hardware(rows[0]), ["", "path", *columns], body)


def plain(row: Measurement) -> float | None:
    return row.ratio


def replayed(row: Measurement) -> float | None:
    return row.replayed_ratio


def memory(row: Measurement) -> float | None:
    return row.memory_ratio


def compiled(row: Measurement) -> float | None:
    theirs = row.others_replayed_ms.get("compiled")
    return theirs and row.replayed_ms and theirs / row.replayed_ms


def fastest(row: Measurement) -> float | None:
    return row.fastest_peer_ratio


def summary() -> Table:
    files = {"TF32": "loops-gpu", "TF32 off": "loops-exact-gpu", "bfloat16 autocast": "loops-autocast-gpu"}
    loops = {label: with_products(name) for label, name in files.items()}
    jobs, stream = load("jobs-gpu"), grouped(load("stream-cpu"), lambda row: row.name.endswith("int8"))
    body = [
        [f"[{len(jobs)} whole jobs](#jobs)", "torch", figure(geometric_mean(map(plain, jobs))), ""],
        *(
            [f"[Loops with products](#loops), {label}", "the Python loop", pair(own, plain), pair(own, replayed)]
            for label, own in loops.items()
        ),
        *(
            [f"[Layers, {dtype}](#layers)", "cuDNN", pair(own, plain), pair(own, replayed)]
            for dtype, own in grouped(load("suite-gpu"), lambda row: row.dtype).items()
        ),
        ["[Layers on two CPU cores](#on-a-cpu)", "torch", pair(load("suite-cpu"), plain), ""],
        ["[Loops with products, two cores](#on-a-cpu)", "the Python loop", pair(with_products("loops-cpu"), plain), ""],
        *(
            [
                f"[Frozen {'int8' if int8 else 'float32'}, one core](#frozen-layers)",
                "the fastest",
                pair(own, fastest),
                "",
            ]
            for int8, own in stream.items()
        ),
    ]
    return Table("Geometric means", ["", "against", "plain", "replayed"], body)


def with_products(name: str) -> list[Measurement]:
    return [row for row in load(name) if row.name in WITH_PRODUCTS]


def headline() -> Table:
    rows = sorted(load("jobs-gpu"), key=lambda row: -(row.ratio or 0))
    body = [[row.name, figure(row.ratio, "x"), f"{row.startup_seconds:.1f} s"] for row in rows]
    return Table(tables.hardware(rows[0]), ["Job", "Speed-up", "Start-up, with empty caches"], body)


def sections() -> dict[str, Table]:
    usual: dict[str, Value] = {"ms": lambda row: row.ms, "plain": plain, "replayed": replayed}
    of_jobs: dict[str, Value] = {"start-up s": lambda row: row.startup_seconds, "memory": memory}
    return {
        "summary": summary(),
        "jobs": by_name("jobs-gpu", {"ms": lambda row: row.ms, "plain": plain, **of_jobs}),
        "loops": by_name(
            "loops-gpu",
            {"µs a step": lambda row: row.replayed_ms and 1e3 * row.replayed_ms / row.shape["steps"]}
            | {"plain": plain, "replayed, against compiled": compiled},
        ),
        "calls": by_name("calls-gpu", usual),
        "shapes": by_name("shapes-gpu", usual),
        "attention": by_name("attention-gpu", usual),
        "linear": by_name("linear-gpu", usual, lambda row: not row.backward or row.name.endswith("and backward")),
        "opencl": by_name("opencl-gpu", {"ms": lambda row: row.ms, "plain": plain}),
        "suite-cpu": by_name("suite-cpu", {"ms": lambda row: row.ms, "plain": plain, "against the fastest": fastest}),
        "stream-cpu": by_name(
            "stream-cpu", {"µs": lambda row: row.ms and 1e3 * row.ms, "against the fastest": fastest}
        ),
        "stream": by_name("stream-gpu", usual),
    }


if __name__ == "__main__":
    for marker, table in sections().items():
        tables.rewrite(ROOT / "docs" / "benchmarks.md", marker, tables.markdown(table))
    tables.rewrite(ROOT / "README.md", "jobs", tables.markdown(headline()))
