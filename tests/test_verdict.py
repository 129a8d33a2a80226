"""`ok` is earned."""

import pytest

from cudnndiag import Attempt, Case, Finding, Settings, check, diagnose_log
from cudnndiag.commands.conclude import conclude
from cudnndiag.core.results.diagnosis import Basis, Diagnosis, OfLayers, OfText, Reading
from cudnndiag.core.results.evidence import Check, Environment
from cudnndiag.live.session import attempt_of
from cudnndiag.rules.attempts.diagnose import case_verdict
from tests.support import DATA, conv_of
from tests.test_log import execution, record

CONV = conv_of("--shape 2,8,9,9")
RIGHT = Attempt("graph", "ok", check=Check(elements=9))


def verdict(attempt, **more):
    return conclude(Diagnosis(OfLayers(), "executed", cases=[Case(CONV, [attempt], "ok")], **more)).verdict


def test_what_earns_it():
    assert verdict(RIGHT) == "ok"
    assert verdict(Attempt("graph", "predicted"), basis=Basis(target_named=True)) == "ok"
    assert verdict(Attempt("graph", "ok", logged=True), basis=Basis(shows_work=True)) == "ok"


def test_what_does_not():
    assert conclude(Diagnosis(OfText(Reading.NO_WORK), "log")).verdict == "undetermined"
    assert {verdict(Attempt("graph", outcome)) for outcome in ("ok", "predicted")} == {"undetermined"}
    assert verdict(RIGHT, interrupted=True) == verdict(RIGHT, basis=Basis(incomplete=True)) == "undetermined"
    assert verdict(RIGHT, findings=[Finding("tool-fault", "", severity="warning")]) == "undetermined"
    assert verdict(RIGHT, findings=[Finding("mixed-installation", "")]) == "failed"


def test_a_run_that_carries_no_comparison():
    attempt = attempt_of({"outcome": "ran", "id": 1}, CONV, "graph", Environment(), on_gpu=True)
    assert (attempt.verified, case_verdict(Case(CONV, [attempt]))) == (False, "undetermined")


@pytest.mark.parametrize(
    "line",
    [
        "Killed",
        "job.sh: line 7: 48211 Killed                  python train.py",
        "job.sh: line 7: 48211 Bus error               python train.py",
        "Illegal instruction",
        "slurmstepd: error: Detected 1 oom_kill event in StepId=81.batch.",
        "slurmstepd: *** JOB 81 ON node3 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***",
        "    Reason:       OOMKilled",
        "Process finished with exit code 137",
        "  exitcode  : -11 (pid: 7)",
        "thread 'main' panicked at src/main.rs:4:5:",
        "E0101 00:00:00.000000 7 pjrt.cc:12] Execution of replica 0 failed",
        "error: the launch timed out",
        "E! CuDNN (v91900 56) func",
        "Difference at 4: 1880, expected 2256",
        'with the cudnn frontend json:\n{"context":{"compute_da',
    ],
)
def test_a_failure_of_any_kind_beside_a_healthy_log(line):
    assert diagnose_log(text=f"{execution()}{line}\n").verdict != "ok"
    assert (
        diagnose_log(text=execution() + "step done\n" * 60_000 + f"{line}\n" + "step done\n" * 60_000).verdict != "ok"
    )


@pytest.mark.parametrize(
    "line",
    [
        "epoch 3: top-1 error: 23.4% loss 0.3",
        "MeanSquaredError: 0.0123 after 5 steps",
        "Process finished with exit code 0",
        "export CUDNN_LOGERR_DBG=1",
        "E0000 00:00:1770000123.402211 5120 cuda_blas.cc:1418] Unable to register cuBLAS factory: Attempting to",
    ],
)
def test_ordinary_output_is_no_failure(line):
    assert diagnose_log(text=f"{execution()}{line}\n").verdict == "ok"


def test_a_log_that_ends_anywhere_inside_a_record():
    ending = record("E", "cudnnConvolutionForward", "Error: CUDNN_STATUS_BAD_PARAM; Reason: mystery").rstrip()
    assert [cut for cut in range(5, len(ending)) if diagnose_log(text=execution() + ending[:cut]).verdict == "ok"] == []


def test_what_is_only_described_has_not_worked():
    instruction = (DATA / "failing/xla-differences-without-headline.txt").read_text().splitlines()[4]
    texts = (instruction.partition(" for eng")[0], "Unable to register cuDNN factory")
    assert {diagnose_log(text=text).verdict for text in texts} == {"undetermined"}


def test_a_baseline_does_not_excuse_a_case_that_should_fail_and_passes(tmp_path):
    suite, old, h200 = tmp_path / "suite.toml", tmp_path / "old.json", Settings(target="h200")
    suite.write_text('[[conv]]\nshape = [2, 8, 9, 9]\nexpect = "failed"\n')
    old.write_text(check(suite, h200).render("json"))
    assert check(suite, h200, baseline=old).verdict == "failed"
