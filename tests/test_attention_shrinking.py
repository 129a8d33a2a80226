"""Fixes and shrinking for attention, on a worker whose faults the tests invent."""

import json

import pytest

from cudnndiag import Settings, diagnose
from cudnndiag.ops.attention.attention import Attention
from tests.support import convs_of, validated
from tests.support.scripted import RIGHT, WRONG, ran, script_worker
from tests.test_attention import passes_of

DAMAGED = WRONG | {"damaged_tensors": ["dq", "dk"], "tolerance_used": 30.0}


@pytest.fixture
def shrunk(monkeypatch):
    def shrunk(flags, is_wrong):
        def answer(request):
            attention = Attention.from_message(request["problem"])
            assert attention.well_formed
            return [ran(1, DAMAGED if is_wrong(attention) else RIGHT)]

        script_worker(monkeypatch, answer)
        report = diagnose(passes_of(flags), Settings(), minimize=60)
        validated(json.loads(report.render("json")))
        assert report.cases[-1].minimized
        return report, report.cases[-1].conv

    return shrunk


def test_a_bias_fault_is_mended_and_shrunk_to_what_it_needs(shrunk):
    def is_wrong(each):
        return each.pass_ == "bwd" and each.bias and each.bias[2] == 1 < each.length and each.kv_length > 4

    report, smallest = shrunk("--shape 4,8,200,64 --kv-heads 2 --bias-shape 4,1,1,200 --mask causal", is_wrong)
    assert (smallest.q, smallest.v, smallest.bias, smallest.mask) == ((1, 1, 2, 8), (1, 1, 5, 8), (1, 1, 1, 5), "none")
    finding = report.findings[0]
    assert any("made smaller: query length 2 and key length 5" in detail for detail in finding.details)
    fix = finding.fixes[0]
    assert (finding.code, fix.proof, fix.changes_layer) == ("wrong-result", "executed", False)
    assert {each.bias for each in convs_of(fix.command)} == {(4, 1, 200, 200)}


@pytest.mark.parametrize(
    ("flags", "is_wrong", "most"),
    [
        pytest.param("1,1,1030,8", lambda each: each.length == each.kv_length > 20, 40, id="sizes that fit each other"),
        pytest.param("1,1,1125,8", lambda each: each.length % 128 == 101, 101, id="a remainder"),
    ],
)
def test_joint_moves_leave_a_local_minimum(shrunk, monkeypatch, flags, is_wrong, most):
    assert shrunk(f"--shape {flags} --pass fwd", is_wrong)[1].length <= most
    monkeypatch.setattr("cudnndiag.live.shrinker.joint_moves", lambda problem, sizes: [])
    assert shrunk(f"--shape {flags} --pass fwd", is_wrong)[1].length > 1000
