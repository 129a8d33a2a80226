"""What the parent makes of a worker's answers, and what the worker hands to cuDNN. None of it needs a GPU."""

import json
from contextlib import ExitStack
from ctypes import c_void_p
from unittest.mock import MagicMock, Mock

import pytest

from cudnndiag import check, diagnose, diagnose_log
from cudnndiag.core.results.evidence import Check
from cudnndiag.ops.conv.graphs import graph_of
from cudnndiag.worker.backend import Backend
from cudnndiag.worker.constants import Attr
from cudnndiag.worker.engines import EnginePlanner
from tests.support import DATA, conv_of, recording
from tests.support.scripted import RIGHT, WRONG, ran, script_worker

LAYER = "--shape 2,8,9,9 --filter 16,8,3,3 --pass fwd --api graph"


@pytest.mark.parametrize(
    ("answer", "proof"),
    [
        (ran(1), "executed"),
        (ran(1, None, unchecked="no kernels"), "untested"),
        (ran(1, RIGHT | {"informative": False}), "untested"),
    ],
)
def test_a_fix_is_executed_only_with_verified_values(monkeypatch, answer, proof):
    refusal = {"outcome": "refused", "call": "cudnnBackendFinalize", "status": "CUDNN_STATUS_BAD_PARAM"}
    script_worker(
        monkeypatch, lambda request: [refusal if request["problem"]["w"][1] != request["problem"]["x"][1] else answer]
    )
    (finding, *_) = diagnose(conv_of(LAYER.replace("16,8", "16,3"))).findings
    assert {fix.proof for fix in finding.fixes} == {proof}


def test_the_fastest_right_engine_replaces_a_wrong_one(monkeypatch):
    engines = [
        ran(1, WRONG, time_ms=0.1),
        ran(2, time_ms=5.0),
        ran(3, time_ms=0.5),
        ran(4, None, time_ms=0.2),
        ran(5, time_ms=9.0),
    ]
    script_worker(monkeypatch, lambda request: engines if request["every"] else engines[:1])
    for every in (False, True):
        assert diagnose(conv_of(LAYER), every=every).findings[0].fixes[0].command.endswith("--engine 3")


@pytest.mark.parametrize(
    ("now", "verdict"),
    [
        ([ran(1, WRONG), ran(2)], "ok"),
        ([ran(1, WRONG), ran(2, WRONG)], "failed"),
        ([ran(1), ran(2, WRONG)], "failed"),
        ([{"outcome": "crashed", "id": 1}, ran(2)], "failed"),
        ([{"outcome": "refused", "id": 1}], "failed"),
    ],
)
def test_a_baseline_excuses_only_the_faults_that_it_has(monkeypatch, tmp_path, now, verdict):
    suite, old = tmp_path / "suite.toml", tmp_path / "old.json"
    suite.write_text('[[conv]]\nshape = [2, 8, 9, 9]\npass = "fwd"\napi = "graph"\n')
    script_worker(monkeypatch, lambda request: [ran(1, WRONG), ran(2)])
    stored = json.loads(check(suite, every=True).render("json"))
    # The same operation, as another release might spell it.
    stored["convolutions"][0]["command"] = (
        "cudnndiag conv --api graph --cudnn 'a b' --pass forward --pad 0 --shape 2x8x9x9"
    )
    old.write_text(json.dumps(stored))
    script_worker(monkeypatch, lambda request: now)
    assert check(suite, every=True, baseline=old).verdict == verdict


class Listening:
    """In place of cuDNN: keeps the attributes that each descriptor is given."""

    handle = None

    def __init__(self):
        self.descriptors = []

    def call(self, name, *arguments):
        if name == "cudnnBackendCreateDescriptor":
            self.descriptors.append({})
        elif name == "cudnnBackendSetAttribute":
            self.descriptors[-1][arguments[1]] = tuple(arguments[-1])

    status_of = call


def test_each_tensor_of_a_graph_gets_its_own_pointer():
    conv, cudnn, pointers = conv_of(LAYER), Listening(), {"x": 256, "w": 512, "y": 768}
    with ExitStack() as cleanup:
        EnginePlanner(Backend(cudnn, cleanup), graph_of(conv))._execute(c_void_p(), pointers, 1024, 0)
    *described, pack = cudnn.descriptors
    shapes = {
        each[Attr.TENSOR_UNIQUE_ID][0]: each[Attr.TENSOR_DIMENSIONS]
        for each in described
        if Attr.TENSOR_UNIQUE_ID in each
    }
    given = zip(pack[Attr.VARIANT_PACK_UNIQUE_IDS], pack[Attr.VARIANT_PACK_DATA_POINTERS], strict=True)
    assert {shapes[uid]: pointer for uid, pointer in given} == {conv.x: 256, conv.w: 512, conv.y: 768}


def test_a_replay_answers_the_doubt_about_a_known_fault(machine):
    log = DATA / "logs/torch-wrong-engine-70.log.xz"
    before, after = (
        next(each.details for each in diagnose_log(log, replay=replay).findings if each.code == "known-fault")
        for replay in (False, True)
    )
    assert after == [*before[:-1], "Replay: fails here."]


def test_the_recording_is_of_the_present_worker():
    assert recording.recorded()[recording.CODE] == recording.digest_of_worker(), f"renew it: see {recording.__name__}"


def test_the_digest_sees_operators_but_not_comments():
    plain = recording.meaning_of("def f(a):\n    return a + 1\n")
    assert recording.meaning_of('def f(a: int) -> int:\n    """Adds."""\n    return (a+1)  # one\n') == plain
    for body in ("return a - 1", "return 1 + a", "return a + 0", "yield a + 1", "return not a + 1"):
        assert recording.meaning_of(f"def f(a):\n    {body}\n") != plain


def test_the_digest_covers_what_the_child_computes_with():
    files = {file.relative_to(recording.PACKAGE).as_posix() for file in recording.files_of_worker()}
    shared = {"ops/conv/exactness.py", "ops/attention/inputs.py", "ops/attention/graphs.py", "ops/graph/inputs.py"}
    assert shared | {"worker/common.cuh", "ops/conv/device/kernels.cu"} <= files
    assert not [file for file in files if file.startswith(("cli/", "render/", "rules/", "logs/"))]


@pytest.mark.parametrize("damage", [(3, 0), (0, 3)])
def test_one_wrong_run_of_two_is_wrong(damage):
    from cudnndiag.worker.job import Job

    checks = iter((Check(100, wrong=count), count) for count in damage)
    bench = Mock(unchecked=None, kernels=Mock(missing=None), reference_is_kept=True, inspect=lambda *_: next(checks))
    job = Job.__new__(Job)
    job._stopwatch, job._machine, job._request = None, MagicMock(), {"timed": False}
    check = job._measure(Mock(), bench, Mock(), (), Mock())["check"]
    assert (check["wrong"], check["varies"]) == (3, True)
