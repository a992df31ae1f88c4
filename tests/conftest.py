import ctypes

import pytest


@pytest.fixture(autouse=True)
def store(tmp_path_factory, monkeypatch):
    """Keeps each test out of the user's store, and the user's settings out of the test."""
    folder = tmp_path_factory.mktemp("store")
    monkeypatch.setenv("FALTUNG_STORE", str(folder))
    for name in ("FALTUNG_SELECT", "FALTUNG_WORKSPACE_LIMIT", "FALTUNG_LOG"):
        monkeypatch.delenv(name, raising=False)
    return folder


@pytest.fixture
def one_thread(monkeypatch):
    """A larger team would wait for cores on a busy machine, and its rankings would not be final."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    openmp = ctypes.CDLL("libgomp.so.1")
    threads = openmp.omp_get_max_threads()
    openmp.omp_set_num_threads(1)
    yield
    openmp.omp_set_num_threads(threads)
