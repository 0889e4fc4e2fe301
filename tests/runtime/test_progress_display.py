"""`progress=True`."""

import io
import sys

import pytest

from lance_cuvs.runtime import progress


@pytest.fixture
def play(monkeypatch):
    """Reports each `(seconds, stage, done, total)` at that time."""

    def play(*reports):
        now = 0
        monkeypatch.setattr(progress, "monotonic", lambda: now)
        with progress.reporting(True) as report:
            for now, *values in reports:  # noqa: B007
                report(*values)

    return play


def test_a_log_gets_occasional_lines_whose_rate_ignores_resumed_rows(play, capsys):
    play(*((second, "encode", 8000 + 200 * second, 10_000) for second in range(11)))
    assert capsys.readouterr() == (
        "",
        "encode: 9,000/10,000, 200/s, 0:00:05 left\nencode: 10,000 done in 10.0 s\n",
    )


def test_early_convergence_is_not_counted_as_iterations(play, capsys):
    play((2, "train_ivf", 1, 50), (6, "train_ivf", 3, 50), *[(7, "train_ivf", 50, 50)] * 2)
    assert capsys.readouterr().err.splitlines() == [
        "train_ivf: 3/50 iterations, 0.5/s, at most 0:01:34 left",
        "train_ivf: done in 7.0 s",
    ]


def test_a_terminal_gets_a_bar_and_its_cursor_back(play, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    play((0, "encode", 100, 1000), (1, "encode", 400, 1000))
    assert "400/1,000, 300/s, 0:00:02 left" in terminal.getvalue()
    assert terminal.getvalue().endswith("\x1b[?25h")
    assert sys.stderr is terminal
