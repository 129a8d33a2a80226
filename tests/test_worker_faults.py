"""A child that hangs, aborts or is interrupted gives a result, and leaves nothing behind."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from cudnndiag.core.settings import Settings
from cudnndiag.live.session import Session
from tests.support import COMMAND, ENVIRONMENT, codes, conv_of, examined, report_of

LAYER = conv_of("--shape 2,8,9,9 --api graph")
# Makes the worker stall or abort as it builds one engine. The real cuDNN does everything else.
SABOTAGE = """
import os, sys, time
if sys.argv[1:2] == ["serve"]:
    from cudnndiag.worker import job
    real = job.Job._try
    def sabotaged(self, offer):
        if offer.id == 0 or {always}:
            open({marker!r}, "w").write(str(os.getpid()))
            {action}
        return real(self, offer)
    job.Job._try = sabotaged
"""


def sabotage(folder, action, always=False):
    (folder / "sitecustomize.py").write_text(SABOTAGE.format(action=action, always=always, marker=str(folder / "pid")))
    (folder / "tmp").mkdir()
    return {"PYTHONPATH": f"{folder}{os.pathsep}{ENVIRONMENT['PYTHONPATH']}", "TMPDIR": str(folder / "tmp")}


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(pid):
    try:
        return ") Z " in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return True


def test_a_stalled_child_is_a_timeout_and_the_next_run_gets_a_new_one():
    with Session(Settings(target="h200")) as session:
        assert session.run(LAYER).verdict == "ok"
        pid = session.worker._child.pid
        os.kill(pid, signal.SIGSTOP)
        session.worker.timeout = 0.3
        case = session.run(LAYER)
        assert ([attempt.outcome for attempt in case.attempts], is_gone(pid)) == (["timeout"], True)
        session.worker.timeout = 60
        assert examined(session, [LAYER]).verdict == "ok"


@pytest.mark.parametrize(
    ("action", "outcome", "code"), [("os.abort()", "crashed", "execution-fault"), ("time.sleep(99)", "timeout", "hang")]
)
def test_one_engine_is_blamed_and_the_rest_go_on(tmp_path, action, outcome, code):
    env = sabotage(tmp_path, action)
    exit_code, report = report_of(
        "conv --shape 2,8,9,9 --pass fwd --api graph --all --target h200 --timeout 8", env=env
    )
    outcomes = {attempt["id"]: attempt["outcome"] for attempt in report["convolutions"][0]["attempts"]}
    assert (exit_code, codes(report), outcomes.pop(0)) == (1, [code], outcome)
    assert len(outcomes) > 3
    assert set(outcomes.values()) == {"predicted"}
    assert not list((tmp_path / "tmp").iterdir())


def test_a_fault_of_the_tool_is_undetermined(tmp_path):
    code, report = report_of("conv --shape 2,8,9,9 --target h200", env=sabotage(tmp_path, "1 / 0", always=True))
    assert (code, codes(report)) == (3, ["tool-fault"])


@pytest.mark.parametrize(
    ("number", "times"), [(signal.SIGINT, 1), (signal.SIGINT, 10), (signal.SIGTERM, 1), (signal.SIGKILL, 1)]
)
def test_a_signal_ends_the_child_too(tmp_path, number, times):
    process = subprocess.Popen(
        [*COMMAND, "conv", "--shape", "2,8,9,9", "--target", "h200", "--format", "json"],
        env=ENVIRONMENT | sabotage(tmp_path, "time.sleep(99)", always=True),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    wait_for(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
    for _ in range(times):
        process.send_signal(number)
        time.sleep(0.001)
    output, errors = process.communicate(timeout=60)
    wait_for(lambda: is_gone((tmp_path / "pid").read_text()))
    assert errors == b""
    if number != signal.SIGKILL:
        assert (process.returncode, json.loads(output)["interrupted"]) == (130, True)
        assert not list((tmp_path / "tmp").iterdir())
