"""Comparisons of real cuDNN installations, with the real clock."""

import json

import pytest

from cudnndiag import Settings, check, convolution
from tests.support import codes, convs_of
from tests.test_gpu_runs import BAD_GRADIENT

pytestmark = pytest.mark.gpu
LAYERS = [
    convolution(shape=(32, width, size, size), pad=1, dtype="f16", layout="nhwc")
    for width, size in ((64, 56), (256, 28))
]


@pytest.mark.parametrize("repeat", range(10))
def test_a_cudnn_does_not_differ_from_itself(repeat):
    (comparison,) = check(LAYERS, [Settings(), Settings()], speed=True).comparisons
    assert (comparison.changes, comparison.compared, comparison.timed) == ([], 6, 6)


def test_a_fault_of_the_newer_version_is_newly_wrong(older_cudnn):
    (comparison,) = check([convs_of(BAD_GRADIENT)], [Settings(cudnn=older_cudnn), Settings()], every=True).comparisons
    assert any(change.kind == "newly-wrong" and "engine 70" in change.detail for change in comparison.changes)


def test_a_baseline_fails_only_if_it_was_faster(tmp_path):
    baseline, before = tmp_path / "old.json", json.loads(check(LAYERS, speed=True, budget=10).render("json"))
    baseline.write_text(json.dumps(before))
    assert check(LAYERS, speed=True, budget=10, baseline=baseline).verdict == "ok"
    for case in before["convolutions"]:
        case["timing"] |= {"median_ms": case["timing"]["median_ms"] / 20, "spread_ms": 0}
    baseline.write_text(json.dumps(before))
    assert codes(check(LAYERS, speed=True, budget=10, baseline=baseline))[0] == "slower-than-baseline"
