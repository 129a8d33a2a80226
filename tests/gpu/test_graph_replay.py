"""Logged graphs, run again as they were."""

import pytest

from cudnndiag import diagnose_log
from tests.support import codes
from tests.support.graphs import BUILT, FINISHED, log_text, recognise_nothing

pytestmark = pytest.mark.gpu
VERIFIED = "verified"


@pytest.fixture(autouse=True)
def plain(monkeypatch, gpu):
    if gpu.environment.sm != 90:
        pytest.skip("the logs name engines of Hopper")
    recognise_nothing(monkeypatch)


def told(report):
    return [(case.replay, [(each.id, each.outcome, each.reason) for each in case.attempts]) for case in report.cases]


@pytest.mark.parametrize("name", FINISHED + BUILT)
def test_a_healthy_graph_is_verified(name):
    report = diagnose_log(text=log_text(name), replay=True)
    assert (report.verdict, {case.replayed.value for case in report.cases}) == ("ok", {VERIFIED}), told(report)


def test_wrong_gradients_are_found_by_their_values():
    report = diagnose_log(text=log_text("alibi-row-bias"), replay=True)
    assert (codes(report)[0], report.cases[0].replayed.value) == ("wrong-result", VERIFIED), told(report)
    assert set(report.cases[1].attempts[-1].check.damaged_tensors) == {"dq", "dk", "dv"}


def test_it_runs_on_its_logged_engine():
    for case in diagnose_log(text=log_text("attention-dropout"), replay=True).cases:
        logged, here = case.attempts
        assert (here.id, here.knobs, here.outcome, here.logged) == (logged.id, logged.knobs, "ok", False)


def test_the_batch_of_70000_fails_again():
    report = diagnose_log(text=log_text("attention-batch-70000"), replay=True)
    assert (report.verdict, [case.replayed.value for case in report.cases]) == ("failed", [VERIFIED, "reproduced"]), (
        told(report)
    )


def test_the_sliced_mask_faults_again():
    report = diagnose_log(text=log_text("attention-sliced-mask"), replay=True)
    assert (codes(report)[0], report.cases[0].replayed.value) == ("misaligned-pointer", "reproduced"), told(report)
