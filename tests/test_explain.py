"""`explain`, and that its examples do what it says."""

import json
import re

import pytest

from cudnndiag import Settings, diagnose
from cudnndiag.core.cudnn.status import STATUSES_8, STATUSES_9
from cudnndiag.core.resources import table
from cudnndiag.core.results.catalog import finding_entry, look_up
from tests.support import ROOT, codes, convs_of, examined, run

FINDINGS = table("findings")


def examples(on_gpu):
    return [code for code, entry in FINDINGS.items() if "failing" in entry and entry.get("needs_gpu", False) == on_gpu]


def check_example(code, report_on):
    failing, passing = (report_on(finding_entry(code)[kind]) for kind in ("failing", "passing"))
    assert code in codes(failing)
    assert (passing.verdict, code in codes(passing)) == ("ok", False)


@pytest.mark.parametrize("code", examples(on_gpu=False))
def test_example(h200, code):
    def report_on(flags):
        target = re.search(r"--target (\w+)", flags)
        return diagnose(convs_of(flags), Settings(target=target[1])) if target else examined(h200, convs_of(flags))

    check_example(code, report_on)


@pytest.mark.parametrize("code", examples(on_gpu=True))
def test_example_that_needs_a_gpu(machine, code):
    check_example(code, lambda flags: diagnose(convs_of(flags)))


def test_the_catalog_and_the_source_have_the_same_codes():
    source = "".join(file.read_text() for file in (ROOT / "cudnndiag").rglob("*.py"))
    stated = {
        entry["code"]
        for entry in (*table("messages").values(), *table("calls")["reasons"], *table("refusals")["reason"])
    }
    assert stated <= FINDINGS.keys()
    source += "".join(f'"{code}"' for code in stated)
    assert set(re.findall(r'Finding\(\s*"([a-z0-9-]+)"', source)) <= FINDINGS.keys()
    assert {code for code in FINDINGS if f'"{code}"' not in source} <= {"bad-stride", "bad-dilation"}  # f"bad-{name}"


def test_a_code():
    text = run("explain channel-mismatch").stdout
    assert all(
        part in text
        for part in (FINDINGS["channel-mismatch"]["why"], "--filter 16,3,3,3", "--filter 16,8,3,3", "Fixes")
    )


@pytest.mark.parametrize("name", ["BAD_PARAM", "cudnn_status_bad_param", "2000", "3"])
def test_a_status_in_either_numbering(name):
    assert run(f"explain {name}").stdout.startswith("CUDNN_STATUS_BAD_PARAM (2000 in cuDNN 9, 3 before 9)")


def test_every_status_has_a_meaning_and_a_next_step():
    assert [number for number in STATUSES_8 | STATUSES_9 if not look_up(str(number))["next"]] == []


@pytest.mark.parametrize(
    ("name", "meant"), [("chanel", "channel-mismatch"), ("BAD_PARM", "BAD_PARAM"), ("true_halve", "true-half")]
)
def test_a_near_miss(name, meant):
    done = run(f"explain {name}")
    assert (done.returncode, done.stderr.endswith(f"Did you mean {meant}?\n")) == (2, True)


def test_the_list():
    assert all(code in run("explain").stdout for code in ("no-device", "gpu-null", "EXECUTION_FAILED_CUDART"))
    assert len(json.loads(run("explain --format json").stdout)) == len(FINDINGS) + len(STATUSES_9)


def test_the_manual_page_is_up_to_date():
    assert (ROOT / "docs/findings.md").read_text() == run("explain --format markdown").stdout
