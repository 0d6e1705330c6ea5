"""`seqfuse ladder`."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated

from typer import Option

from seqfuse.bench import record
from seqfuse.bench.record import Measurement, Refused
from seqfuse.cli import options as o
from seqfuse.cli.running import Job, Presentation, measure, refusals
from seqfuse.ladder import Optimisation, Rung, checksums, sample_data
from seqfuse.ladder.climb import MASKS, Climb, tabulate

_BITS = ", ".join(f"{option.value} {str(option.name).lower()}" for option in Optimisation)


@refusals()
def ladder(
    sizes: o.Shape = None,
    opts: Annotated[int | None, Option(min=0, max=31, metavar="MASK", help=f"Run one rung, a sum of: {_BITS}.")] = None,
    sums: Annotated[
        bool, Option("--checksums", help="Run one rung (default 31) on the data of NVIDIA's sample too.")
    ] = False,
    device: o.Device = None,
    seconds: o.Seconds = None,
    json: o.Json = False,
    output: o.Output = None,
    plot: o.Plot = None,
    source: o.Source = None,
    page: o.Page = None,
) -> None:
    """Switch on five optimisations of an LSTM one at a time, and go on to torch's kernels and seqfuse's."""
    presentation = Presentation(json, output, source, plot, page, tabulate, chart="ladder")
    if source:
        return presentation.present(record.load(source))
    steps, layers, hidden, batch = o.stack_of(sizes)
    (setting,) = o.settings_of(device, None, False, False, seconds)
    on_gpu = setting.device.type == "cuda"
    climb = Climb(steps, layers, hidden, batch, setting)
    remarks = [] if on_gpu else ["A CPU has no streams: that optimisation (bit 2) is left out."]

    def own(path: str) -> Iterator[Measurement]:
        try:
            yield from climb.seqfuse_lstm(path)
        except Refused as refusal:
            remarks.append(f"Left out: {refusal}")

    if sums or opts is not None:
        mask = 31 if opts is None else opts
        jobs = [Job(f"mask {mask}", partial(climb.rung, mask))]
        if sums:
            try:
                data = sample_data(steps, layers, hidden, batch, setting.device)
            except ImportError as error:
                raise Refused(str(error)) from error
            remarks.append(checksums(Rung(data, mask)()))
    else:
        jobs = [Job(f"mask {mask}", partial(climb.rung, mask, then_replayed=mask == 31)) for mask in MASKS]
        jobs.append(Job("torch", climb.torch_lstm))
        jobs += [Job(path, partial(own, path)) for path in (("step", "cluster", "wide") if on_gpu else ("cpu",))]
    rows, status = measure(jobs)
    presentation.remark = "\n".join(remarks)
    presentation.present(rows, status)
