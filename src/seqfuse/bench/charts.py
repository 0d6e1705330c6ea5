"""Measurements as pictures. Importing this needs matplotlib."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure

from seqfuse.bench.record import Measurement, Refused
from seqfuse.bench.tables import figure, grouped, hardware

_COLOURS = ("#1f6fb4", "#f08c1e", "#3a9c5a", "#8e5bb5")


def check_format(file: Path) -> None:
    if file.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise Refused(f"--plot expects a file ending in .png, .svg or .pdf, got {file}")


def save(picture: Figure, file: Path) -> None:
    """With no date and no random names in it, so that equal data gives an equal file."""
    date = {".svg": "Date", ".pdf": "CreationDate"}.get(file.suffix.lower())
    with matplotlib.rc_context({"svg.hashsalt": "seqfuse"}):
        picture.savefig(file, dpi=130, metadata={date: None} if date else None)


def _tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    axes.margins(x=0.1, y=0.01)


def _speed_up(row: Measurement) -> float:
    """Replayed where there is such a time, since that is the harder comparison."""
    ratio = row.replayed_ratio or row.ratio
    if ratio is None:
        raise Refused(f"{row.name} has no pair of times to draw")
    return ratio


def _title(rows: Sequence[Measurement]) -> str:
    if len(grouped(rows, lambda row: (hardware(row), row.replayed_ratio is None))) > 1:
        raise Refused("a chart shows one machine, and either plain or replayed times; these measurements mix them")
    how = ", both replayed from CUDA graphs" if rows[0].replayed_ratio else ""
    return f"Speed-up of seqfuse over torch.nn{how}\n{hardware(rows[0])}"


def bars(rows: Sequence[Measurement]) -> Figure:
    """A panel for each pass, with a bar for each workload and dtype."""
    names, dtypes = (list(dict.fromkeys(getattr(row, key) for row in rows)) for key in ("name", "dtype"))
    passes = grouped(rows, lambda row: row.mode)
    height = 1.5 + (len(names) + 1) * (0.13 + 0.11 * len(dtypes))
    picture = Figure((2.5 + 3.8 * len(passes), height), layout="constrained")
    picture.suptitle(_title(rows), fontsize=11)
    panels = picture.subplots(1, len(passes), sharex=True, sharey=True, squeeze=False)[0]
    thickness, legend = 0.84 / len(dtypes), {}
    for axes, (mode, group) in zip(panels, passes.items()):
        for dtype, series in grouped(group, lambda row: row.dtype).items():
            index, ratios = dtypes.index(dtype), [_speed_up(row) for row in series]
            places = np.array([*(names.index(row.name) for row in series), len(names) + 0.3])
            ratios.append(statistics.geometric_mean(ratios))
            places += thickness * (index - (len(dtypes) - 1) / 2)
            legend[dtype] = axes.barh(places, ratios, thickness, color=_COLOURS[index % len(_COLOURS)])
            labels = [f"{ratio:.{2 if ratio < 2 else 1}f}" for ratio in ratios]  # a narrow loss must not read as 1.0
            axes.bar_label(legend[dtype], labels, padding=2, fontsize=7)
        axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.set_title(mode, fontsize=11)
        _tidy(axes)
    panels[0].set_yticks([*range(len(names)), len(names) + 0.3], [*names, "geometric mean"])
    panels[0].get_yticklabels()[-1].set_fontweight("bold")
    panels[0].invert_yaxis()
    picture.legend(legend.values(), legend, loc="outside lower center", ncols=len(dtypes), frameon=False)
    return picture


def heat_map(rows: Sequence[Measurement]) -> Figure:
    """A panel for each dtype and pass, of hidden size against batch. Red is slower than torch."""
    hiddens, batches = (sorted({row.shape[size] for row in rows}) for size in ("hidden", "batch"))
    groups = grouped(rows, lambda row: f"{row.dtype}, {row.mode}")
    size = (max(6.5, len(groups) * (1.2 + 0.65 * len(batches))), 1.6 + 0.36 * len(hiddens))
    picture = Figure(size, layout="constrained")
    picture.suptitle(_title(rows), fontsize=11)
    for axes, (title, group) in zip(picture.subplots(1, len(groups), squeeze=False)[0], groups.items()):
        doublings = np.full((len(hiddens), len(batches)), np.nan)
        for row in group:
            y, x, ratio = hiddens.index(row.shape["hidden"]), batches.index(row.shape["batch"]), _speed_up(row)
            doublings[y, x] = math.log2(ratio)
            colour = "black" if 0.65 < ratio < 4.5 else "white"
            axes.text(x, y + 0.12, figure(ratio), ha="center", va="center", fontsize=9, color=colour)
            axes.text(x, y - 0.27, row.path, ha="center", va="center", fontsize=6, color=colour)
        axes.imshow(doublings, cmap="RdBu", norm=TwoSlopeNorm(0, -1, 3.5), origin="lower", aspect="auto")
        axes.set_xticks(range(len(batches)), map(str, batches))
        axes.set_yticks(range(len(hiddens)), map(str, hiddens))
        axes.set(title=title, xlabel="batch", ylabel="hidden size")
    return picture


def ladder(rows: Sequence[Measurement]) -> Figure:
    """The time of each rung, plain and replayed."""
    series = {"plain": [row.ms or 0 for row in rows]}
    if any(row.replayed_ms for row in rows):
        series["replayed from a CUDA graph"] = [row.replayed_ms or 0 for row in rows]
    picture = Figure((8, 1.5 + 0.42 * len(rows)), layout="constrained")
    axes, thickness = picture.subplots(), 0.8 / len(series)
    for index, (name, times) in enumerate(series.items()):
        places = np.arange(len(rows)) + thickness * (index - (len(series) - 1) / 2)
        drawn = axes.barh(places, times, thickness, color=_COLOURS[index], label=name)
        axes.bar_label(drawn, list(map(figure, times)), padding=2, fontsize=8)
    axes.set_yticks(range(len(rows)), [row.name for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel("milliseconds for a forward pass")
    axes.set_title(f"The optimisation ladder of an LSTM\n{hardware(rows[0])}", fontsize=11)
    if len(series) > 1:
        axes.legend(loc="lower right", frameon=False)
    _tidy(axes)
    return picture
