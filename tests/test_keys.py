"""Cases and findings have keys that stay the same, and rules leave the evidence as it was read."""

import copy
import json

import pytest

from cudnndiag import Settings, attention, check, convolution, diagnose, diagnose_log
from cudnndiag.logs.stream import read_paths
from cudnndiag.ops.command_lines import subject_key
from cudnndiag.ops.registry import readers
from cudnndiag.rules.programs.exits import Processes, without_survived_errors
from cudnndiag.rules.texts.logged import diagnose_text
from tests.support import DATA, conv_of
from tests.test_log import execution

H200 = Settings(target="h200")
BAD = {"shape": "2,8,9,9", "filter": "4,3,3,3"}


def test_stored_baselines_hold_these_keys():
    layers = convolution(shape="2,8,9,9", dtype="f16", pad=1, pass_="fwd") + attention(shape="2,4,64,64", pass_="bwd")
    assert list(map(subject_key, layers)) == ["conv-621af63318707bb5", "attention-a644205268b1c735"]


def test_spelling_does_not_change_a_key_and_meaning_does():
    plain = subject_key(conv_of("--shape 2,8,9,9 --pad 1"))
    assert subject_key(conv_of("--pad 1,1 --filter 8,8,3,3 --shape 2x8x9x9 --dtype float32")) == plain
    others = ("--pass wgrad", "--dtype f16", "--engine 0", "--engine 1", "--api legacy", "--bias", "--stride 2")
    keys = [plain, *(subject_key(conv_of(f"--shape 2,8,9,9 --pad 1 {flags}")) for flags in others)]
    assert len(set(keys)) == len(keys)


def test_a_finding_keeps_its_key_across_gpus_engines_and_shrinking():
    def key(settings=H200, minimize=None, **more):
        return diagnose(convolution(**BAD | more), settings, minimize=minimize).findings[0].key

    assert key() == key(Settings(target="h100")) == key(engine=1) == key(minimize=20)
    assert key() != key(shape="4,8,9,9")


def test_a_baseline_is_matched_by_key_and_not_by_command(tmp_path):
    suite, stored = [convolution(**BAD)], tmp_path / "old.json"
    report = json.loads(check(suite, H200).render("json"))
    for case in report["convolutions"]:
        case["command"] = "spelt in another way"
    stored.write_text(json.dumps(report))
    assert check(suite, H200, baseline=stored).verdict == "ok"
    assert check([convolution(**BAD, dtype="f16")], H200, baseline=stored).verdict == "failed"


def evidence(observed):
    return {name: value for name, value in vars(observed).items() if not callable(value)}


@pytest.mark.parametrize("after_a_log", [False, True])
def test_rules_do_not_edit_what_was_observed(tmp_path, after_a_log):
    (tmp_path / "log").write_text(execution())
    pastes = sorted((DATA / "pastes").glob("*.txt"))
    assert len(pastes) > 20
    for paste in pastes:
        observed = read_paths([str(tmp_path / "log"), str(paste)] if after_a_log else [str(paste)], readers())
        as_read = copy.deepcopy(evidence(observed))
        diagnose_text(observed)
        without_survived_errors(observed, Processes("1", set(), False, ""))
        assert evidence(observed) == as_read, paste.name


def test_a_case_without_a_pass_is_a_baseline_for_every_pass(tmp_path):
    report = diagnose_log(DATA / "failing" / "pytorch-snippet-filter-over-2g.txt")
    (tmp_path / "old.json").write_text(report.render("json"))
    checked = check([report.cases[0].passes], H200, baseline=tmp_path / "old.json")
    assert [case.in_baseline for case in checked.cases] == [True] * 3


def test_no_two_findings_of_a_report_share_a_key():
    statuses = ("MAPPING_ERROR", "INTERNAL_ERROR", "EXECUTION_FAILED")
    pasted = diagnose_log(text="".join(f"RuntimeError: cuDNN error: CUDNN_STATUS_{each}\n" for each in statuses))
    limits = diagnose(attention(shape="2,8,512,36", dropout=0.1), H200)
    for report in (pasted, limits):
        keys = [finding.key for finding in report.findings]
        assert len(set(keys)) == len(keys) > 1
