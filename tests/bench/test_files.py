"""Tables and charts from files of measurements. The figures here are made up."""

import dataclasses
import json
from pathlib import Path

import pytest
from rich.console import Console
from support.command import seqfuse
from support.models import require
from typer.testing import CliRunner

from seqfuse.bench import record, tables
from seqfuse.bench.record import Measurement
from seqfuse.cli import app

ROWS = [
    Measurement(name, "cuda:0", dtype, "wide", 1.0, peer, 1e-4, replayed_ms=0.5, peer_replayed_ms=peer / 4)
    for dtype in ("float32", "float16")
    for name, peer in (("first", 4.0), ("second", 16.0))
]
ROW = dataclasses.asdict(ROWS[0])


@pytest.fixture
def data(tmp_path):
    (tmp_path / "trial.json").write_text(record.dumps(ROWS))
    return tmp_path / "trial.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_any_shell_saves_it(encoding, data):
    data.write_bytes(record.dumps(ROWS).replace("\n", "\r\n").encode(encoding))
    assert record.load(data) == ROWS


def test_an_accented_name_in_an_ascii_locale(data):
    accented = dataclasses.replace(ROWS[0], name="réseau", machine={"hardware": "Xeon®", "système": "1"})
    data.write_text(record.dumps([accented]))
    result = CliRunner(charset="ascii").invoke(app, ["bench", "report", str(data)], catch_exceptions=False)
    assert result.exit_code == 0 and "r?seau" in result.stdout and "4.00x" in result.stdout


def test_the_last_row_holds_the_geometric_means(data):
    means = [line.split() for line in seqfuse("bench report", data).stdout.splitlines() if line.startswith("geometric")]
    assert means == [["geometric", "mean", "8.00x", "4.00x"]] * 2


def test_options_narrow_a_file(data):
    rows = json.loads(seqfuse("bench suite second --dtype float16 --json --from", data).stdout)
    assert [(row["name"], row["dtype"]) for row in rows] == [("second", "float16")]
    assert "training" in seqfuse("bench suite --backward --from", data, status=2).stderr


def test_a_narrow_terminal_cuts_no_figure(capsys, monkeypatch):
    monkeypatch.setattr(tables, "Console", lambda **_: Console(width=40, force_terminal=True, color_system=None))
    tables.show(tables.comparisons(ROWS[:2]))
    text = capsys.readouterr().out
    assert all(figure in text for figure in ("16.0x", "0.500", "1.0e-04")) and "…" not in text


def test_a_page_changes_only_between_its_markers(data, tmp_path):
    page = tmp_path / "page.md"
    page.write_text("before\n<!-- trial -->\nstale\n<!-- /trial -->\nafter\n")
    seqfuse("bench suite second --from", data, "--page", page)
    text = page.read_text()
    assert text.startswith("before\n<!-- trial -->\n") and text.endswith("<!-- /trial -->\nafter\n")
    assert "| second | wide | 1.00 | 16.0 | 16.0x |" in text and "stale" not in text and "first" not in text


def test_a_page_without_markers_is_left_alone(data, tmp_path):
    page = tmp_path / "page.md"
    page.write_text("text\n<!-- trial -->\n")
    assert "<!-- /trial -->" in seqfuse("bench report", data, "--page", page, status=2).stderr
    assert page.read_text() == "text\n<!-- trial -->\n"


@pytest.mark.parametrize("command", ["bench suite", "ladder"])
def test_equal_data_gives_an_equal_chart(command, data, tmp_path):
    require("matplotlib")
    charts = [tmp_path / name for name in ("a.svg", "b.svg")]
    for chart in charts:
        seqfuse(f"{command} --from", data, "--plot", chart)
    assert charts[0].read_text() == charts[1].read_text() and "second" in charts[0].read_text()


def test_a_heat_map_needs_shapes(data):
    assert '"hidden" and "batch"' in seqfuse("bench heatmap --from", data, status=2).stderr


@pytest.mark.parametrize(
    "content, reason",
    [
        (None, "cannot read"),
        (b"", "not JSON"),
        (b"\x89PNG\r\n\x1a\n\xff", "not JSON"),
        (record.dumps(ROWS)[:-40].encode(), "line 5"),
        ([], "one or more"),
        (ROW, "a list"),
        ([ROW, 3], "measurement 2 should be an object"),
        ([{"name": "first"}], 'measurement 1 has no "device"'),
        ([ROW | {"ms": "1,5"}], '"ms" should be a number of 0 or more, or null, but is "1,5"'),
        ([ROW | {"peer_ms": -1}], '"peer_ms"'),
        ([ROW | {"error": float("nan")}], "NaN"),
        ([ROW | {"backward": "no"}], "true or false"),
        ([ROW | {"others_ms": {"other": 0}}], "positive"),
    ],
)
def test_a_wrong_file_is_refused_with_the_place(content, reason, tmp_path):
    file = tmp_path / "wrong.json"
    if content is not None:
        file.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    message = seqfuse("bench suite --from", file, status=2).stderr
    assert reason in message and "wrong.json" in message


def test_the_committed_measurements_name_their_machine():
    for file in (Path(__file__).parents[2] / "benchmarks" / "data").glob("*.json"):
        for row in record.load(file):
            assert {"hardware", "openvino" if row.device.startswith("opencl") else "torch"} <= row.machine.keys(), file
