"""Lists that people bring, and tables that have to fit their terminal."""

import fcntl
import os
import pty
import struct
import subprocess
import termios

import pytest

QUICK = ("--device=cpu", "--select=heuristic")
LONG = (
    "x=1x4x9x9 w=4x2x3x3 stride=2x1 pad=1:0x2 dilation=1x2 groups=2 dtype=bf16 layout=nhwc bias=1"
)


def test_a_list_includes_others_from_its_own_folder(faltung, tmp_path):
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/outer").write_text(
        '--dt=bf16 --dir=BWD_W --mb=8\nic2oc2iw9kw3n"a"\n--reset --dir=FWD_I --batch=inner\n'
    )
    (tmp_path / "lists/inner").write_text('mb4ic1oc1iw5kw3n"b"\n')
    results = faltung.json("tune", "lists/outer", *QUICK)["results"]
    assert [(one["name"], one["problem"]) for one in results] == [
        ("a", "backward_filter x=8x2x9 w=2x2x3 dtype=bf16"),
        ("b", "forward x=4x1x5 w=1x1x3"),
    ]
    (tmp_path / "lists/inner").write_text("--batch=outer")
    assert "do not include each other" in faltung("tune", "lists/outer", status=2).stderr
    (tmp_path / "lists/inner").unlink()
    assert "cannot read 'lists/inner'" in faltung("tune", "lists/outer", status=2).stderr


def test_every_output_names_what_was_left_out(faltung, tmp_path):
    (tmp_path / "list").write_text('--dir=FWD_I ic1oc1iw5kw3 --dt=s8 ic1oc1iw5kw3n"<small>"')
    done = faltung("bench", "list", "--report=page.html", *QUICK)
    assert "left out <small>: the types are 's8'" in done.stdout
    assert "left out <small>" in done.stderr
    assert "left out &#60;small&#62;" in (tmp_path / "page.html").read_text()
    assert [one["name"] for one in faltung.json("verify", "list", *QUICK)["left_out"]] == [
        "<small>"
    ]


def test_a_misspelt_algorithm_is_bad_input(faltung):
    message = faltung("tune", "x=1x1x8 w=1x1x3", "--algorithm=winogard", status=2).stderr
    assert "'winogard', expected one of" in message
    assert "winograd" in message


@pytest.mark.parametrize("command", ["tune", "explain", "verify", "bench"])
def test_tables_fit_a_terminal_and_lose_nothing(faltung, command, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    reader, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 60, 0, 0))
    words = [faltung.path, command, "forward " + LONG, *QUICK]
    subprocess.run(words, stdout=terminal, check=True)
    text = os.read(reader, 1 << 16).decode()
    os.close(terminal)
    os.close(reader)
    assert max(map(len, text.splitlines())) <= 60
    assert LONG in " ".join(text.split())
    assert LONG in faltung(*words[1:]).stdout
