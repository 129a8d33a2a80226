"""--speed with the real clock. How fast anything is belongs to benchmarks/slow_layers.py."""

import pytest

from cudnndiag import attention, convolution, diagnose
from cudnndiag.live.session import Session
from cudnndiag.live.speed.measure import sharing_notices, survey, time_conversion, time_in_turns
from tests.support import convs_of

pytestmark = pytest.mark.gpu
LAYER = {"shape": "8,64,56,56", "filter": "64,64,3,3", "pad": 1, "dtype": "f16"}


def test_the_timed_engine_is_the_one_that_a_framework_picks(gpu):
    convs = convolution(**LAYER, api="graph")
    for conv, timing in zip(convs, time_in_turns([(gpu, conv) for conv in convs]), strict=True):
        assert timing.engine == next(attempt.id for attempt in gpu.run(conv).attempts if attempt.picked)
        assert len(timing.times_ms) >= 6


def test_a_surveyed_engine_can_be_pinned_with_its_knobs(gpu):
    (conv,) = convolution(**LAYER, pass_="fwd")
    found = [each.timing for each in survey(gpu, conv, 2)]
    assert len({timing.engine for timing in found}) > 1
    assert gpu.run(conv.through("graph", found[0].engine, found[0].knobs)).verdict == "ok"


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_converting_can_be_timed(gpu, dtype):
    problems = convolution(**LAYER | {"dtype": dtype})[0], attention(shape="2,8,512,64", dtype=dtype)[0]
    assert None not in [time_conversion(gpu, problem) for problem in problems]


def test_every_fix_that_is_offered_runs_and_is_right():
    report = diagnose(convolution(**LAYER | {"dtype": "f32", "math": "fma", "filter": "62,64,3,3"}), speed=True)
    assert (report.verdict, None in [case.timing for case in report.cases]) == ("ok", False)
    for fix in (fix for finding in report.findings for fix in finding.fixes):
        assert diagnose(convs_of(fix.command)).verdict == "ok", fix.command


def test_a_second_worker_is_seen_on_the_gpu(gpu):
    if gpu.worker.ask("processes")["processes"] is None:
        pytest.skip("this driver does not list processes")
    with Session(gpu.settings) as other:
        assert other.on_gpu
        assert sharing_notices(gpu)
