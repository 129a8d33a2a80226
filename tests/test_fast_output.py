"""Much output: little of it is read closely, nothing telling is lost, and the program does not wait for the reader."""

import ctypes
import os
import sys
import time

import pytest

from cudnndiag import diagnose_log
from cudnndiag.logs.lines.sieve import Sieve
from cudnndiag.logs.observed import Observed
from cudnndiag.watch.program import Program
from cudnndiag.watch.spool import Spool
from tests.support import codes
from tests.test_log import EXPECTED, PASTES, execution
from tests.test_places import FAILED, at, prefixed, traceback


def chatter(lines=8000, form="step {0} on cuda:0 loss 0.{0} weight 3 val error 0.{0}\n"):
    return "".join(map(form.format, range(lines)))


@pytest.mark.parametrize("form", ["step {0} on cuda:0, val error 0.{0}, cudnn on\n", "\r{0:x} INFO engine weights"])
def test_ordinary_output_does_not_reach_the_readers(form):
    text, sieve = chatter(200_000, form), Sieve(lambda: None)
    kept = [part for start in range(0, len(text), 50_000) for part in sieve.feed(text[start : start + 50_000])]
    assert sum(map(len, [*kept, *sieve.finish()])) < len(text) / 10


@pytest.mark.parametrize("name", [name for name in EXPECTED if not name.startswith("wrapper")])
def test_a_paste_amid_much_output_reads_as_it_does_alone(name):
    paste = (PASTES / name).read_text()
    alone, amid = diagnose_log(text=paste), diagnose_log(text=f"{chatter(5000)}{paste}\n{chatter(2000)}")
    assert (amid.verdict, codes(amid)) == (alone.verdict, codes(alone))
    assert [case.conv for case in amid.cases] == [case.conv for case in alone.cases]


@pytest.mark.parametrize("line", ["step 7 on cuda:0 loss nan", "Segmentation fault", "worker exit code 9"])
def test_one_bad_line_amid_much_output_is_not_ok(line):
    healthy = execution() + chatter() + "worker exit code 0\n" * 3000
    assert diagnose_log(text=healthy + chatter()).verdict == "ok"
    assert diagnose_log(text=f"{healthy}{chatter(2000)}{line}\n{chatter()}").verdict == "undetermined"


def test_a_late_error_keeps_its_place():
    others = prefixed("[rank0]: ", chatter())
    report = diagnose_log(text=others + prefixed("[rank1]: ", traceback()) + others)
    assert report.findings[0].places == [at(rank=1)]


def test_a_count_that_is_too_low_says_so():
    report = diagnose_log(
        text=execution() + "UserWarning: Plan failed with a cudnnException: CUDNN_STATUS_NOT_SUPPORTED\n" * 20_000
    )
    assert 200 <= report.findings[0].count < 20_000
    assert any("too low" in notice for notice in report.notices)


def test_past_the_deadline_only_the_end_is_read_and_that_is_a_gap(tmp_path):
    (tmp_path / "output").write_text(f"{chatter(20_000)}loss nan\n{chatter(20_000)}{FAILED}\n")
    observed = Observed()
    Spool(tmp_path / "output", observed).finish(deadline=time.monotonic() - 1)
    assert (len(observed.failures), observed.nan_loss, len(observed.gaps)) == (1, None, 1)


def test_output_is_passed_on_while_the_reader_holds_the_interpreter(tmp_path):
    script = "print('x' * 5_000_000, flush=True); open(__import__('sys').argv[1], 'w')"
    done, interval = tmp_path / "done", sys.getswitchinterval()
    with open(tmp_path / "shown", "wb") as shown:
        program = Program([sys.executable, "-c", script, str(done)], os.environ, tmp_path, shown.fileno())
        # Unlike os.access, a call through PyDLL lets no other thread run.
        access, path, limit = ctypes.PyDLL(None).access, bytes(done), time.monotonic() + 30
        sys.setswitchinterval(100)
        try:
            while (missing := access(path, os.F_OK)) and time.monotonic() < limit:
                pass
        finally:
            sys.setswitchinterval(interval)
        assert (program.wait(), missing) == (0, 0)
    assert (tmp_path / "shown").stat().st_size == (tmp_path / "output.1").stat().st_size == 5_000_001
