import pytest


@pytest.fixture(autouse=True)
def store(tmp_path_factory, monkeypatch):
    """Keeps each test out of the user's store, and the user's settings out of the test."""
    folder = tmp_path_factory.mktemp("store")
    monkeypatch.setenv("FALTUNG_STORE", str(folder))
    for name in ("FALTUNG_SELECT", "FALTUNG_WORKSPACE_LIMIT", "FALTUNG_LOG"):
        monkeypatch.delenv(name, raising=False)
    return folder
