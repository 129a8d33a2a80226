"""Case files, and the programs for graphs and in Python, run for real. The faults are those of 9.19.0 on Hopper."""

import os
import shutil
import subprocess
import sys

import pytest

from cudnndiag import check, diagnose, diagnose_log
from tests.gpu.test_attention_repro import BIAS_FAULT, IN_C, SHRUNK
from tests.support import codes, convs_of
from tests.support.c_programs import compiled, cudnn_folder
from tests.support.graphs import log_text

pytestmark = pytest.mark.gpu

OF_OTHER_KINDS = [
    "built-fp8",
    "built-layernorm",
    "built-matmul-gelu",
    "built-paged",
    "built-ragged",
    "built-conv-stats",
]
WRONG_ENGINE = "--shape 3,128,28,28 --filter 8,128,3,3 --pad 1 --stride 2 --dtype bf16 --pass wgrad --engine 70"
CONVOLUTIONS = {
    WRONG_ENGINE: 1,
    "--shape 2,8,9,9 --filter 4,3,3,3 --pass fwd": 1,
    "--shape 8,64,28,28 --pad 1 --dtype f16 --layout nhwc --pass fwd --api graph --activation relu": 0,
    "--shape 2,8,5,6,7 --stride 2 --dtype bf16 --pass dgrad --api graph": 0,
    "--shape 2,8,9,9 --groups 2 --pass wgrad --api legacy": 0,
    "--shape 2,8,9,9 --bias --beta 1 --pass fwd --api legacy": 0,
}


@pytest.fixture(autouse=True)
def on_hopper(gpu):
    if gpu.environment.sm != 90:
        pytest.skip("the logs and faults name engines of Hopper")


@pytest.fixture
def case_of(tmp_path):
    def written(name):
        diagnose_log(text=log_text(name), emit_case=tmp_path / "case.toml")
        return tmp_path / "case.toml"

    return written


def run_repro(report, folder):
    """A script gets no help in finding its libraries."""
    (case,) = (case for case in report.cases if case.repro)
    words, variables = [sys.executable, folder / "repro.py"], dict(os.environ)
    if case.repro_language == "python":
        words[1].write_text(case.repro, encoding="utf-8")
    elif shutil.which("cc"):
        libraries = [cudnn_folder(), *sorted(cudnn_folder().parents[1].glob("*/lib")), os.getenv("LD_LIBRARY_PATH")]
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(map(str, filter(None, libraries)))
        words = [compiled(case.repro, folder)]
    else:
        pytest.skip("needs a C compiler")
    done = subprocess.run(words, capture_output=True, text=True, env=variables, timeout=240)
    assert "Traceback" not in done.stderr, done.stderr
    assert "does not offer" not in done.stdout
    return done


@pytest.mark.parametrize("language", ["c", "python"])
@pytest.mark.parametrize("name", OF_OTHER_KINDS)
def test_a_graph_runs_from_its_case_file_and_in_its_program(case_of, tmp_path, name, language):
    report = check(case_of(name), repro=language)
    assert (report.verdict, report.cases[0].attempts[-1].verified) == ("ok", True), report.render()
    done = run_repro(report, tmp_path)
    assert (done.returncode, "ok: the values are right" in done.stdout) == (0, True), done.stdout


@pytest.mark.parametrize("language", ["c", "python"])
def test_wrong_gradients_come_back_from_a_case_file_and_in_its_program(case_of, tmp_path, language):
    report = check(case_of("alibi-row-bias"), repro=language)
    assert (report.verdict, codes(report)[0]) == ("failed", "wrong-result"), report.render()
    done = run_repro(report, tmp_path)
    assert (done.returncode, "elements are wrong" in done.stdout) == (1, True), done.stdout


def test_all_and_speed_take_a_graph(case_of):
    (case,) = check(case_of("built-matmul-gelu"), every=True, speed=True, budget=20).cases
    assert (all(each.verified for each in case.working), case.verdict, case.timing.median_ms > 0) == (True, "ok", True)


def test_a_logged_attention_is_verified_from_its_case_file(case_of):
    report = check(case_of("attention-dropout"))
    assert report.verdict == "ok", report.render()


def test_a_failure_comes_back_from_its_case_file_and_in_its_script(case_of, tmp_path):
    report = check(case_of("attention-sliced-mask"), repro="python")
    assert (report.verdict, codes(report)[0]) == ("failed", "misaligned-pointer"), report.render()
    done = run_repro(report, tmp_path)
    assert done.returncode == 1, done.stdout
    assert "MISALIGNED" in done.stdout or "cudnnBackendExecute" in done.stdout


@pytest.mark.parametrize(("flags", "code"), CONVOLUTIONS.items())
def test_a_convolutions_script_fails_just_where_cudnn_does(tmp_path, flags, code):
    done = run_repro(diagnose(convs_of(flags), repro="python"), tmp_path)
    assert (done.returncode, ("FAILED: " if code else "ok: 0 of ") in done.stdout) == (code, True), done.stdout
    assert ("\nelement [" in done.stdout) == (flags == WRONG_ENGINE), done.stdout


@pytest.mark.parametrize("flags", [flags for flags in IN_C if flags != SHRUNK])
def test_an_attentions_script_fails_just_where_the_c_program_does(tmp_path, flags):
    done = run_repro(diagnose(convs_of(f"cudnndiag attention {flags}"), repro="python"), tmp_path)
    assert done.returncode == IN_C[flags], done.stdout
    assert ("(within " in done.stdout) == (flags == BIAS_FAULT), done.stdout
