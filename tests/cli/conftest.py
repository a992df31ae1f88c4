import json
import os
import subprocess

import pytest


class Command:
    """The program that FALTUNG_COMMAND names, run in a scratch folder."""

    def __init__(self, folder):
        self.path = os.path.abspath(os.environ["FALTUNG_COMMAND"])
        self.folder = folder

    def __call__(self, *arguments, status=0, stdin=None):
        done = subprocess.run(
            [self.path, *map(str, arguments)],
            cwd=self.folder,
            input=stdin,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)


@pytest.fixture
def faltung(tmp_path, monkeypatch):
    # Importing readline sets it too, where os.environ does not show it.
    monkeypatch.setenv("COLUMNS", "")
    monkeypatch.delenv("COLUMNS")
    return Command(tmp_path)


@pytest.fixture(params=["cpu", "cuda"])
def device(request, faltung):
    if request.param == "cuda" and len(faltung.json("devices")["devices"]) == 1:
        assert "FALTUNG_REQUIRE_GPU" not in os.environ
        pytest.skip("no GPU")
    return request.param
