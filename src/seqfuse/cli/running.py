"""From a list of things to measure to tables, files and an exit status."""

import dataclasses
import importlib
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import torch
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

import seqfuse
from seqfuse.bench import record, tables, timing
from seqfuse.bench.compare import Mismatch
from seqfuse.bench.record import Measurement, Refused

FAILED, WRONG_CALL = 1, 2


class Job(NamedTuple):
    label: str
    run: Callable[[], Iterable[Measurement]]


@contextmanager
def refusals() -> Iterator[None]:
    """A refusal ends the command with its reason, in one line."""
    try:
        yield
    except Refused as refusal:
        print(f"Error: {refusal}", file=sys.stderr)
        raise typer.Exit(WRONG_CALL) from None


def measure(jobs: Sequence[Job], path: str | None = None) -> tuple[list[Measurement], int]:
    """The measurements and the exit status. A job that fails is reported, and the others still run."""
    rows: list[Measurement] = []
    status, console = 0, Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    # The bar is redrawn between jobs only: a thread of its own would disturb the timing.
    progress = Progress(*columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal)
    forced = seqfuse.use_path(path) if path else nullcontext()
    with progress, redirect_stdout(sys.stderr), timing.on_capture_stream(), forced:
        task = progress.add_task("", total=len(jobs))
        for done, job in enumerate(jobs):
            progress.update(task, description=job.label, completed=done, refresh=True)
            try:
                rows.extend(job.run())
            except Mismatch as mismatch:
                console.print(f"Mismatch: {job.label}: {mismatch}")
                status = FAILED
            except (Refused, RuntimeError, MemoryError) as error:
                console.print(f"Error: {job.label}: {error}")
                status = status or (WRONG_CALL if _asked_too_much(error) else FAILED)
    if jobs and not (rows or status):
        raise Refused("nothing was measured: all that was asked for was skipped, or does not train")
    return rows, status


def _asked_too_much(error: Exception) -> bool:
    # Torch's CPU allocator and `use_path` have no exception classes of their own.
    phrases = ("can't allocate memory", "path cannot serve this call")
    return isinstance(error, Refused | MemoryError | torch.OutOfMemoryError) or any(p in str(error) for p in phrases)


@dataclasses.dataclass
class Presentation:
    """Where the results go. All that can be wrong with that is found on construction, before anything is measured."""

    json: bool
    output: Path | None = None
    source: Path | None = None
    plot: Path | None = None
    page: Path | None = None
    tabulate: Callable[[Sequence[Measurement]], list[tables.Table]] = tables.overview
    chart: str = "bars"  # a function of `bench.charts`, which is imported only to plot
    remark: str = ""

    def __post_init__(self) -> None:
        if self.page and not self.source:
            raise Refused("--page needs --from, since the figures of a page come from a file of measurements")
        for file in filter(None, (self.output, self.plot)):
            if os.path.isdir(file) or not os.path.isdir(file.parent):
                raise Refused(f"cannot write {file}: expected the name of a file in a folder that exists")
        if self.plot:
            try:
                self._charts = importlib.import_module("seqfuse.bench.charts")
            except ImportError as error:
                raise Refused("--plot needs matplotlib: pip install matplotlib") from error
            self._charts.check_format(self.plot)

    def present(self, rows: Sequence[Measurement], status: int = 0) -> None:
        laid_out = self.tabulate(rows)
        if isinstance(sys.stdout, io.TextIOWrapper):  # a name may have letters that the locale lacks
            sys.stdout.reconfigure(errors="replace")
        if self.json:
            sys.stdout.write(record.dumps(rows))
        elif rows:
            tables.show(laid_out)
            print(tables.versions(rows))
        if self.remark:
            print(self.remark, file=sys.stderr if self.json else sys.stdout)
        try:
            if self.output and rows:
                self.output.write_text(record.dumps(rows))
            if self.plot and rows:
                self._charts.save(getattr(self._charts, self.chart)(rows), self.plot)
        except OSError as error:
            raise Refused(f"cannot write {error.filename or 'the results'}: {error.strerror}") from error
        if self.page and self.source:
            text = "\n\n".join([*map(tables.markdown, laid_out), tables.versions(rows)])
            tables.rewrite(self.page, self.source.stem, text)
        if status:
            raise typer.Exit(status)
