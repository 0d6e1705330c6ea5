"""Checking and timing the rungs, and what lies above them: torch's own LSTM and seqfuse's paths."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import torch

import seqfuse
from seqfuse.bench import machine, modules, timing
from seqfuse.bench.compare import Setting, require_memory, verify
from seqfuse.bench.record import Measurement, Refused
from seqfuse.bench.tables import Table, figure, hardware
from seqfuse.bench.workloads import Workload
from seqfuse.ladder.data import Result, normal_data
from seqfuse.ladder.rungs import Optimisation, Rung

MASKS = (0, 1, 3, 7, 15, 31)


def _label(mask: int) -> str:
    names = [str(option.name).lower() for option in Optimisation(mask)]
    if mask > 1 and mask in MASKS:
        return f"{mask}: + {names[-1]}"
    return f"{mask}: {', '.join(names) or 'separate kernels'}"


class Climb:
    """One set of data with its float64 result and torch's time, to which every contestant is compared."""

    def __init__(self, steps: int, layers: int, hidden: int, batch: int, setting: Setting) -> None:
        self.workload, self.setting = Workload("", "LSTM", steps, layers, hidden, hidden, batch), setting
        require_memory(20 * self.workload.weights + 4 * (5 * layers + 12) * steps * batch * hidden, setting.device)
        self.data = normal_data(steps, layers, hidden, batch, setting.device)
        self.truth = self._module(torch.nn.LSTM, torch.float64)()._asdict()
        self._peer = self._module(torch.nn.LSTM)
        self.peer_result = self._peer()._asdict()
        self._times: dict[object, tuple[float, float | None]] = {}

    def _module(self, kind: type[torch.nn.LSTM], dtype: torch.dtype = torch.float32) -> Callable[[], Result]:
        size, layers = self.workload.hidden, self.workload.layers
        lstm = kind(size, size, layers, device=self.setting.device, dtype=dtype).requires_grad_(False).eval()
        values = (tensor for pair in zip(self.data.weights, self.data.biases) for sides in pair for tensor in sides)
        for parameter, value in zip(lstm.parameters(), values):
            parameter.copy_(value)
        x, h, c = (tensor.to(dtype) for tensor in self.data[:3])

        @torch.no_grad()
        def call() -> Result:
            output, state = lstm(x, (h, c))
            return Result(output, *state)

        return call

    def _time(self, call: Callable[[], Result]) -> tuple[float, float | None]:
        if call not in self._times:
            device, seconds = self.setting.device, self.setting.seconds
            plain = timing.plain_ms(call, device, seconds)
            self._times[call] = plain, timing.replayed_ms(call, device, seconds) if device.type == "cuda" else None
        return self._times[call]

    def _measure(self, name: str, path: str, call: Callable[[], Result]) -> Measurement:
        result = self.peer_result if call is self._peer else call()._asdict()
        accuracy = verify(result, self.peer_result, self.truth, tf32=modules.rounds_to_tf32(self.setting.device))
        (ms, replayed_ms), (peer_ms, peer_replayed_ms) = self._time(call), self._time(self._peer)
        return Measurement(
            name,
            str(self.setting.device),
            "float32",
            path,
            ms,
            peer_ms,
            *accuracy,
            replayed_ms=replayed_ms,
            peer_replayed_ms=peer_replayed_ms,
            flops=self.workload.flops(),
            shape=self.workload.shape,
            machine=machine.describe(self.setting.device),
        )

    def rung(self, mask: int, *, then_replayed: bool = False) -> Iterator[Measurement]:
        yield (row := self._measure(_label(mask), "ladder", Rung(self.data, mask)))
        if then_replayed and row.replayed_ms:
            yield dataclasses.replace(row, name=f"{mask} as a CUDA graph", ms=row.replayed_ms)

    def torch_lstm(self) -> Iterator[Measurement]:
        yield self._measure("cuDNN" if self.data.x.is_cuda else "torch.nn.LSTM", "torch", self._peer)

    def seqfuse_lstm(self, path: str) -> Iterator[Measurement]:
        """Raises `Refused` with the reason if the path does not serve this shape on this device."""
        call = self._module(seqfuse.nn.LSTM)
        try:
            with seqfuse.use_path(path):
                row = self._measure(f"seqfuse, {path} path", path, call)
        except RuntimeError as error:
            if "path cannot serve this call" not in str(error):
                raise
            raise Refused(str(error)) from error
        yield row


def tabulate(rows: Sequence[Measurement]) -> list[Table]:
    if not rows:
        return []
    if untimed := [row.name for row in rows if not row.ms]:
        raise Refused(f'a ladder needs "ms" in each measurement, which {untimed[0]} lacks')

    def speed_up(ms: float | None, baseline: float | None) -> str:
        return figure(ms and baseline and baseline / ms, "x")

    def rate(ms: float | None, flops: int | None) -> str:
        return figure(ms and flops and flops / ms / 1e9)

    first = rows[0]
    columns = [["rung", *(row.name for row in rows)]]
    for header, own, peer in (("plain\nms", "ms", "peer_ms"), ("replayed\nms", "replayed_ms", "peer_replayed_ms")):
        if getattr(first, own):
            times = [getattr(row, own) for row in rows]
            columns.append([header, *map(figure, times)])
            if len(rows) > 1:
                columns.append(["speed-up", *(speed_up(ms, times[0]) for ms in times)])
            else:
                columns.append(["to torch", speed_up(times[0], getattr(first, peer))])
            columns.append(["TFLOP/s", *(rate(ms, row.flops) for ms, row in zip(times, rows))])
    columns.append(["error", *(f"{row.error:.1e}" for row in rows)])
    sizes = ", ".join(
        f"{size} {first.shape[size]}" for size in ("steps", "layers", "hidden", "batch") if size in first.shape
    )
    return [Table.of_columns(f"{hardware(first)}: {first.dtype}, {sizes}", columns)]
