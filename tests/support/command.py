"""Running the `seqfuse` command in the test's own process."""

import json

from typer.testing import CliRunner

from seqfuse.cli import app


def seqfuse(line, *more, status=0):
    """`line` is split at spaces; `more` are whole arguments, such as files."""
    result = CliRunner().invoke(app, [*line.split(), *map(str, more)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def measured(line, device, *more):
    return json.loads(seqfuse(f"{line} --device {device} --seconds 0 --json", *more).stdout)
