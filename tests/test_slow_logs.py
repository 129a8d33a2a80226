"""What a log alone says about speed, and that the short cuts for long logs read the same as the general way."""

import lzma
import re
from datetime import datetime, timedelta

import pytest

from cudnndiag.commands.conclude import conclude
from cudnndiag.logs.stream import read_text
from cudnndiag.ops.registry import readers
from cudnndiag.rules.texts.logged import diagnose_text
from tests.support import ROOT


def recorded(name, folder="slow"):
    return lzma.decompress((ROOT / "tests/data" / folder / f"{name}.log.xz").read_bytes()).decode()


def records(text):
    return re.split(r"(?m)^(?=[IWE]! CuDNN)", text)[1:]


def speed_findings(text):
    report = conclude(diagnose_text(read_text(text, readers())))
    assert report.verdict == "ok"
    return [finding for finding in report.findings if finding.category == "speed"]


def program(calls):
    """A log of calls (batch, height, width[, filters]), each planned when it is new, with 50 ms between records."""
    graph, plan, execution, status = records(recorded("enough-memory"))[:4]
    clock, seen, log = datetime(2025, 1, 1), set(), []
    for call in calls:
        batch, height, width, filters = (*call, 64)[:4]
        for record in ([] if call in seen else [graph, plan]) + [execution, status]:
            clock += timedelta(milliseconds=50 if call not in seen else 5)
            for channels in (64, filters):
                strides = [channels * 8 * height * width, 8 * height * width, height * width, width, 1]
                record = record.replace("[2,64,64,128,128]", f"[{batch},{channels},8,{height},{width}]", 1)
                record = record.replace("[67108864,1048576,16384,128,1]", str(strides).replace(" ", ""), 1)
            record = record.replace("[64,64,3,3,3]", f"[{filters},64,3,3,3]")
            log.append(re.sub(r"Time: \S+", f"Time: {clock.isoformat(timespec='microseconds')}", record))
        seen.add(call)
    return "".join(log)


def test_autotuning_for_each_length():
    (finding,) = speed_findings(recorded("autotuned-lengths"))
    assert (finding.code, finding.severity) == ("changing-shapes", "warning")
    assert re.search(r"length keeps changing.* 20 times, which took \d\.\d s", finding.message)
    assert "multiple of 64" in finding.fixes[0].summary
    assert "benchmark = False" in finding.fixes[1].pytorch


def test_a_growing_key_length():
    (finding,) = speed_findings(recorded("growing-key-length"))
    assert re.search(r"key length keeps changing.* 11 times, which took \d{3} ms", finding.message)
    assert "growing from 100 to 111" in finding.details[0]
    assert "multiple of 128" in finding.fixes[0].summary


@pytest.mark.parametrize(
    ("calls", "named"),
    [
        ([(2, 32, 200 + 7 * step) for step in range(12)], "width keeps"),
        ([(2, 90 + step, 200 - 3 * step) for step in range(12)], "height and width keep"),
        ([(20 + step * 7 % 13, 32, 32) for step in range(13)], "batch size keeps"),
    ],
)
def test_the_size_that_varies_is_named(calls, named):
    (finding,) = speed_findings(program(calls))
    again = len(calls) - 1
    assert f"{named} changing, so cuDNN planned it anew {again} times, which took {again / 10} s" in finding.message
    assert not any("benchmark" in (fix.pytorch or "") for fix in finding.fixes)


WARM_UPS = {
    "training and evaluation": [(batch, side, side) for side in (224, 256) for batch in (32, 32, 7, 64, 11)],
    "a pyramid": [(2, -(-side >> level), 64) for side in (800, 1100, 1333) for level in range(6)],
    "buckets": [(2, 32, 640 + 64 * (step % 10)) for step in range(300)],
    "layers without padding": [(2, 32, 999, 16), *((2, 32, 900 - 30 * layer) for layer in range(12))],
    "distinct layers": [(2, 32, 200 + layer, 8 * layer) for layer in range(1, 20)],
}


@pytest.mark.parametrize("name", WARM_UPS)
def test_a_warm_up_is_no_finding(name):
    assert speed_findings(program(WARM_UPS[name])) == []


def test_autotuning_of_a_few_shapes_is_no_finding():
    text = recorded("autotuned-lengths")
    starts = [match.start() for match in re.finditer(r"I! .*\n.*descriptor: type=CUDNN_BACKEND_OPERATIONGRAPH", text)]
    assert speed_findings(text[: starts[8]]) == []


def test_a_fall_back_when_short_of_memory():
    (finding,) = speed_findings(recorded("short-of-memory"))
    assert finding.code == "late-engine"
    assert "data gradient fell back to engine 1 after 40 plans" in finding.message
    assert "Engine 1 ran 4 times. The search took 1.2 s." in finding.details[0]
    assert [case.conv.pass_ for case in finding.cases] == ["dgrad", "wgrad"]
    assert speed_findings(recorded("enough-memory")) == []


def test_one_process_that_is_short_of_memory_among_others():
    other = recorded("enough-memory").replace("Process=", "Process=1")
    assert [each.code for each in speed_findings(other + recorded("short-of-memory"))] == ["late-engine"]


def test_plans_that_cudnn_refused_were_not_passed_over():
    def refused(record):
        if "descriptor: type=CUDNN_BACKEND_EXECUTION_PLAN" not in record or re.search(r"engine_id.*=(1|62);", record):
            return record
        status = "i!     status: type=cudnnStatus_t; val=CUDNN_STATUS_NOT_SUPPORTED (3000);\n"
        return record + record.partition("\n")[0] + "\n" + status + record[record.index("i! Time") :]

    assert speed_findings("".join(map(refused, records(recorded("short-of-memory"))))) == []
