import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import faltung.torch
import numpy as np
import pytest

PROBLEM = "x=2x6x12x12 w=6x6x3x3"
X = np.ones((2, 6, 12, 12), np.float32)
W = np.ones((6, 6, 3, 3), np.float32)


def test_find_ranks_and_its_names_pin():
    lines = []
    engine = faltung.Engine(select="exhaustive", strict=True, log=lines.append)
    found = engine.find(PROBLEM)
    found, refused = found[:-15], found[-15:]
    assert {candidate.algorithm for candidate in found} == {"direct", "implicit_gemm", "simple"}
    assert {(one.algorithm, one.seconds) for one in refused} == {
        ("depthwise", None),
        ("winograd", None),
        ("fft", None),
        ("whole_fft", None),
        ("channel_sums", None),
        ("fold", None),
        ("indirect", None),
        ("partition", None),
        ("overlap_add", None),
        ("split_bias", None),
        ("split_statistics", None),
        ("split_gradient", None),
        ("split_norm", None),
        ("split_scale", None),
        ("split_prologue", None),
    }
    assert found == sorted(found, key=lambda candidate: candidate.seconds)
    for candidate in found:
        assert engine.supports(PROBLEM, candidate.name)
        assert (faltung.forward(X, W, algorithm=candidate.name, engine=engine) == 54).all()
        assert f"picked {candidate.name} " in lines[-1]


def test_a_pin_that_cannot_be_kept_falls_back_unless_strict():
    engine = faltung.Engine(algorithm={"forward": "cudnn"})
    support = engine.supports(PROBLEM, "cudnn")
    assert not support
    assert "has only implicit_gemm" in support.reason
    assert (faltung.forward(X, W, engine=engine) == 54).all()
    assert engine.statistics().fallbacks == 1
    with pytest.raises(ValueError, match="cudnn"):
        faltung.forward(X, W, engine=engine.with_selection(strict=True))


def test_a_pin_by_name_spares_the_bias_gradient():
    engine = faltung.Engine(strict=True)
    *_, db = faltung.backward(X, W, X[..., 2:, 2:], algorithm="implicit_gemm", engine=engine)
    assert db.tolist() == [200] * 6


def test_threads_share_a_tuning_and_a_reset_frees_the_workspace():
    engine = faltung.Engine(time_runs=True, log=lambda line: time.sleep(0.01))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: faltung.forward(X, W, engine=engine), range(20)))
    assert all((y == 54).all() for y in results)
    totals = engine.statistics()
    assert (totals.tunings, totals.cache_hits) == (1, 19)
    assert totals.computing_seconds > 0
    engine.reset()
    assert engine.statistics().workspace_bytes == 0 < totals.peak_workspace_bytes


def test_a_budget_of_zero_holds():
    engine = faltung.Engine(workspace_limit=0)
    assert (faltung.forward(X, W, engine=engine) == 54).all()
    assert engine.statistics().peak_workspace_bytes == 0


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"select": "best"}, ValueError, "select is 'best'"),
        ({"workspace_limit": -1}, ValueError, "workspace_limit is -1"),
        ({"workspace_limit": "lots"}, ValueError, "lots"),
        ({"algorithm": {"sideways": "simple"}}, ValueError, "sideways"),
        ({"store": "a\0b"}, ValueError, "null character"),
        ({"log": "file.txt"}, TypeError, "log is 'file.txt'"),
        ({"mode": "tune"}, TypeError, "keyword 'mode'"),
    ],
)
def test_bad_settings_are_named(settings, error, message):
    with pytest.raises(error, match=message):
        faltung.Engine(**settings)


@pytest.mark.usefixtures("one_thread")
def test_the_store_is_shipped_and_kept(tmp_path):
    tuned, shipped = tmp_path / "with:colon", tmp_path / "shipped.jsonl"
    pick = faltung.Engine(store=tuned).find(PROBLEM)[0]
    (record,) = faltung.Store(tuned).records()
    assert (record.kind, record.pick) == ("ranking", pick.name)
    assert faltung.Store(tuned).export_to(shipped) == (1, 0)

    deployed = faltung.Engine(store=f"none:{shipped}")
    faltung.forward(X, W, engine=deployed)
    assert (deployed.statistics().store_hits, deployed.statistics().tunings) == (1, 0)

    assert faltung.Store().import_from(shipped).records == 1
    assert faltung.Store().prune(max_days=1) == 0
    assert faltung.Store(max_bytes=1).prune() == 1
    assert faltung.Store(tuned).clear() == 1


def test_other_threads_run_during_a_call(whole):
    x, w = whole(4, 32, 48, 48), whole(32, 32, 3, 3)
    engine = faltung.Engine(select="heuristic", algorithm="simple")
    faltung.forward(x, w, engine=engine)
    main_has_run, saw_it = [], []

    def convolve_until_main_runs():
        for _ in range(100):
            if not main_has_run:
                faltung.forward(x, w, engine=engine)
        saw_it.extend(main_has_run)

    interval = sys.getswitchinterval()
    # The worker then keeps the interpreter, unless a call lets go of it.
    sys.setswitchinterval(1000)
    try:
        worker = threading.Thread(target=convolve_until_main_runs)
        worker.start()
        main_has_run.append(True)
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert saw_it


@pytest.fixture
def ctrl_c():
    """A shell starts background jobs with the signal ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda *_: os.kill(os.getpid(), signal.SIGINT)
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("make", [faltung.Engine, faltung.torch.configure], ids=["plain", "torch"])
def test_ctrl_c_interrupts_tuning(ctrl_c, make):
    engine = make(select="exhaustive")
    threading.Timer(0.05, ctrl_c).start()
    with pytest.raises(KeyboardInterrupt):
        engine.find("x=16x128x56x56 w=128x128x3x3")
    assert faltung.Store().records() == []
    assert (faltung.forward(X, W, engine=engine) == 54).all()


def test_ctrl_c_is_not_lost_in_the_log(ctrl_c):
    with pytest.raises(KeyboardInterrupt):
        faltung.forward(X, W, engine=faltung.Engine(log=ctrl_c))


def test_a_faulty_log_is_reported_and_harmless(monkeypatch):
    reports = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: reports.append(report.exc_type))
    assert (faltung.forward(X, W, engine=faltung.Engine(log=lambda line: 1 / 0)) == 54).all()
    assert reports == [ZeroDivisionError]
