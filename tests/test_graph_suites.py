"""Graphs without a reference in `check`, baselines, `bisect`, --all and --speed, on a scripted GPU."""

import json
import re

import pytest

from cudnndiag import Settings, check, diagnose_log
from cudnndiag.commands.bisect.lineup import Ends
from cudnndiag.commands.bisect.start import bisect_suite
from cudnndiag.commands.bisect.workloads import Criteria
from cudnndiag.core.progress import no_progress
from cudnndiag.live import launch
from cudnndiag.ops.suite_files import read_suite
from tests.support import codes, validated
from tests.support.graphs import log_text
from tests.support.scripted import ran, script_worker
from tests.support.tiny_cudnn import cudnn_files, write_files

CRASH = None
LACKING = "there is no reference for a stored tensor of the type bool"
UNCHECKED = f"ran here, values not checked ({LACKING})"
# Its first operand is made one that cuDNN packs into bits.
WITHOUT_REFERENCE = re.sub(r'("name":"1","dataType":)"\w+"', r'\1"CUDNN_DATA_BOOLEAN"', log_text("built-matmul-gelu"))


def answer_of(engines, request):
    """`engines` has each one's milliseconds, in the heuristics' order."""
    pinned = request["problem"].get("engine")
    offered = [(engine, ms) for engine, ms in engines.items() if pinned in (None, engine)]
    attempts = []
    for rank, (engine, ms) in enumerate(offered[: None if request["every"] else 1]):
        if ms is CRASH:
            attempts.append({"outcome": "crashed", "id": engine, "status": "CUDNN_STATUS_EXECUTION_FAILED"})
        elif request["operation"] != "graph":
            attempts.append(ran(engine))
        else:
            times = {"times_ms": [ms] * 3, "rank": rank} if request.get("samples") else {"time_ms": ms}
            attempts.append(ran(engine, None, unchecked=LACKING, **times))
    return attempts or [{"outcome": "refused", "call": "cudnnBackendFinalize", "status": "CUDNN_STATUS_NOT_SUPPORTED"}]


@pytest.fixture
def engines(tmp_path, monkeypatch):
    """Those of the GPU, to be changed by a test. There is a case file of one fused matrix product."""
    monkeypatch.chdir(tmp_path)
    diagnose_log(text=WITHOUT_REFERENCE, emit_case="case.toml")
    offered = {1: 1.0, 2: 1.0}
    script_worker(monkeypatch, lambda request: answer_of(offered, request))
    return offered


def test_running_is_not_ok_and_the_first_line_says_why(engines):
    report = check("case.toml")
    assert (report.exit_code(), report.summary) == (3, f"of 1 graph: 1 undetermined; 1 graph {UNCHECKED}")
    replayed = diagnose_log(text=WITHOUT_REFERENCE, replay=True)
    assert UNCHECKED in replayed.summary
    assert report.cases[0].replay == replayed.cases[0].replay
    validated(json.loads(report.render("json")))


@pytest.mark.parametrize(("expect", "verdict"), [("ok", "undetermined"), ("values-unchecked", "ok")])
def test_beside_verified_layers_a_suite_must_ask_for_mere_running(engines, tmp_path, expect, verdict):
    suite = tmp_path / "suite.toml"
    suite.write_text(f'[[conv]]\nshape = [2, 8, 9, 9]\n[[graph]]\nfile = "case.toml"\nexpect = "{expect}"\n')
    report = check(suite)
    assert (report.verdict, report.summary.endswith(f"; 1 graph {UNCHECKED}")) == (verdict, True)


def test_a_logged_attention_is_verified_on_its_own_graph(monkeypatch, tmp_path):
    requests = []
    diagnose_log(text=log_text("attention-dropout"), emit_case=tmp_path / "case.toml")
    script_worker(monkeypatch, lambda request: requests.append(request) or [ran(1)])
    assert check(tmp_path / "case.toml").verdict == "ok"
    assert [(each["operation"], len(each["problem"]["graph"]["nodes"])) for each in requests] == [
        ("attention", 13),
        ("attention", 23),
    ]


def test_all_finds_a_later_engine_that_crashes_and_claims_no_values_for_another(engines):
    engines.update({2: CRASH, 3: 0.5})
    assert check("case.toml").verdict == "undetermined"
    report = check("case.toml", every=True)
    assert [each.outcome for each in report.cases[0].attempts] == ["ok", "crashed", "ok"]
    fix = report.findings[0].fixes[0]
    assert (codes(report)[0], fix.ran) == ("execution-fault", None)
    assert fix.summary == "use engine 3, which ran here, values not checked"
    assert "engine 2" in report.render(verbose=True)


def test_a_case_file_keeps_the_engine_that_failed_only_in_the_replay(engines):
    engines[2] = CRASH
    report = diagnose_log(text=WITHOUT_REFERENCE, every=True, emit_case="case.toml")
    assert (report.verdict, read_suite("case.toml").layers[0].problems[0].engine) == ("failed", 2)
    assert codes(check("case.toml"))[0] == "execution-fault"
    del engines[2]
    assert codes(check("case.toml"))[0] == "engine-unavailable"


def test_a_baseline_excuses_only_the_same_fault(engines, tmp_path):
    engines[1] = CRASH
    (tmp_path / "old.json").write_text(check("case.toml", every=True).render("json"))
    assert check("case.toml", every=True, baseline="old.json").cases[0].in_baseline
    engines[2] = CRASH
    assert check("case.toml", every=True, baseline="old.json").verdict == "failed"


def test_speed_finds_a_faster_engine_and_says_that_its_values_were_not_checked(engines):
    engines.update({1: 9.0, 2: 1.0})
    of_suite = check("case.toml", speed=True)
    of_log = diagnose_log(
        text=log_text("alibi-row-bias").replace("CUDNN_DATA_BFLOAT16", "CUDNN_DATA_FP8_E8M0"), speed=True
    )
    for report in (of_suite, of_log):
        (fix,) = next(finding for finding in report.findings if finding.code == "slow-engine").fixes
        assert (fix.summary, fix.ran) == ("use engine 2, which is 9.0 times as fast (values not checked)", None)
        assert all(fix.summary in report.render(name, verbose=True) for name in ("text", "markdown", "json"))
    assert (of_suite.verdict, of_suite.cases[0].timing.median_ms) == ("undetermined", 9.0)


def test_a_graph_that_got_slower_fails_its_baseline(engines, tmp_path):
    (tmp_path / "old.json").write_text(check("case.toml", speed=True).render("json"))
    engines.update({1: 2.0, 2: 2.0})
    report = check("case.toml", speed=True, baseline="old.json")
    assert (report.verdict, codes(report)[0]) == ("failed", "slower-than-baseline")


def test_bisect_finds_the_release_with_which_a_graph_crashes(engines, tmp_path, monkeypatch):
    class OfRelease(launch.Worker):
        def __init__(self, settings, timeout):
            self.first_engine = 1.0 if "/9.11.0/" in str(settings["library"]) else CRASH

        def attempts(self, request):
            return answer_of({1: self.first_engine, 2: 1.0}, request)

    monkeypatch.setattr(launch, "Worker", OfRelease)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folders = [str(write_files(tmp_path / each, cudnn_files(each))) for each in ("9.11.0", "9.12.0", "9.13.0")]
    ends, criteria = Ends(None, None, folders), Criteria(False, False, False)
    report = bisect_suite("case.toml", Settings(target="h200"), ends, criteria, no_progress)
    assert report.findings[0].message == "cuDNN 9.11.0 is good and 9.12.0 is bad"
    assert "With 9.11.0, it runs (values not checked)." in report.findings[0].details
    assert "graph_engine_index = 1 " in report.cases[0].repro
