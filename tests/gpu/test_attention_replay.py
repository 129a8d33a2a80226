"""Logged attentions, run again as they were and verified."""

import pytest

from cudnndiag import diagnose_log
from tests.support import codes
from tests.support.graphs import FINISHED, log_text

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def hopper(gpu):
    if gpu.environment.sm != 90:
        pytest.skip("the logs name engines of Hopper")


def replayed(name):
    report = diagnose_log(text=log_text(name), replay=True)
    return report, [case.replayed.value for case in report.attentions]


@pytest.mark.parametrize("name", [*FINISHED, "built-padded"])
def test_a_finished_attention_is_verified(name):
    report, standings = replayed(name)
    assert (report.verdict, set(standings)) == ("ok", {"verified"}), report.render()


@pytest.mark.parametrize("name", ["built-fp8", "built-paged", "built-ragged"])
def test_other_kinds_are_verified_as_graphs(name):
    report, standings = replayed(name)
    assert (report.verdict, set(standings)) == ("ok", {"verified"}), report.render()


def test_the_batch_of_70000_is_reproduced_and_a_split_is_tried():
    report, standings = replayed("attention-batch-70000")
    assert (codes(report)[0], standings) == ("batch-too-large", ["verified", "reproduced"]), report.render()
    assert report.findings[0].fixes[0].proof == "executed"


def test_the_sliced_mask_is_reproduced_and_a_copy_is_tried():
    report, standings = replayed("attention-sliced-mask")
    assert (codes(report)[0], standings) == ("misaligned-pointer", ["reproduced"]), report.render()
    assert report.findings[0].fixes[0].proof == "executed"
