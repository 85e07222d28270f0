"""What the command says when it fails."""

import pytest
from click.testing import CliRunner

import centerloss
from centerloss.cli import commands


@pytest.mark.parametrize(
    ("error", "status", "text"),
    [
        (centerloss.Error("no images"), 1, "Error: no images"),
        (MemoryError(), 1, "Error: out of memory"),
        (KeyError("rows"), 70, "did not expect this: KeyError('rows')"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_no_traceback(tmp_path, monkeypatch, error, status, text):
    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr(centerloss, "convert", fail)
    result = CliRunner().invoke(commands, ["convert", str(tmp_path), "out"])
    assert result.exit_code == status
    assert text in result.output
