"""`check`, its suites, and the cases that `hunt` draws."""

import json
import shutil
import signal
import subprocess
from xml.etree import ElementTree

import pytest
from hypothesis import given

from cudnndiag import InputError, Settings, check, diagnose
from cudnndiag.commands.hunt import draw
from cudnndiag.core.results.evidence import Environment
from cudnndiag.core.suites import Layer
from cudnndiag.ops.suite_files import parse_suite, read_suite, suite_text
from tests.support import COMMAND, ENVIRONMENT, codes, convs_of, report_of, run, without_driver
from tests.support.installations import Installation, other_cudnn
from tests.support.strategies import small_convs
from tests.test_worker_faults import sabotage, wait_for

H200 = Settings(target="h200")
GOOD = """
[[conv]]
name = "stem"
shape = [32, 3, 224, 224]
filter = [64, 3, 7, 7]
stride = 2
pad = 3
dtype = "f16"
pass = "fwd,wgrad"
"""
BAD = '[[conv]]\nname = "bad"\nshape = [2, 8, 9, 9]\nfilter = [4, 3, 3, 3]\n'
INFERRED = "[[conv]]\nshape = [2, 8, 9, 9]\nfilter = [4, 4, 3, 3]\n"


@pytest.fixture
def suite(tmp_path):
    def write(text, name="suite.toml"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def test_the_built_in_suite():
    code, report = report_of("check --target h200")
    cases = report["convolutions"]
    assert (code, report["findings"], len(cases)) == (0, [], 153)
    assert {(case["dtype"], case["layout"], case["pass"]) for case in cases} == {
        (dtype, layout, pass_)
        for dtype in ("f32", "f16", "bf16")
        for layout in ("nchw", "nhwc")
        for pass_ in ("fwd", "dgrad", "wgrad")
    }
    assert {len(case["x"]) for case in cases} == {3, 4, 5}
    assert {case.conv.dtype for case in check(None, Settings(target="sm75")).convolutions} == {"f32", "f16"}


@without_driver
@pytest.mark.parametrize("command", ["check", "hunt"])
def test_running_nothing_never_passes(command):
    code, report = report_of(command)
    assert (code, report["verdict"]) == (3, "undetermined")
    assert ElementTree.fromstring(run(f"{command} --format junit").stdout).get("errors") != "0"


@pytest.mark.parametrize(
    ("text", "verdict", "leading"),
    [
        (GOOD, "ok", None),
        (GOOD + BAD, "failed", "channel-mismatch"),
        (BAD + 'expect = "failed"', "ok", "channel-mismatch"),
        (BAD + 'expect = "channel-mismatch"', "ok", "channel-mismatch"),
        (BAD + 'expect = "mixed-types"', "failed", "channel-mismatch"),
        (GOOD + 'expect = "failed"', "failed", "unexpected-result"),
        (INFERRED + 'expect = "groups-inferred"', "ok", "groups-inferred"),
        (INFERRED + 'expect = "groups-inferred"\ndtype = "i32"', "failed", "unsupported-type"),
        (
            GOOD.replace("f16", "i8").replace("3, ", "4, ")
            + 'layout = "nhwc"\n'
            + 'scale-type = "f64"\nexpect = "int8-rules"',
            "failed",
            "int8-rules",
        ),
        (GOOD + "api = 'legacy'\nworkspace = 0", "undetermined", "not-predicted"),
    ],
)
def test_expectations(suite, text, verdict, leading):
    report = check(suite(text), H200)
    assert (report.verdict, next(iter(codes(report)), None)) == (verdict, leading)
    assert report.exit_code("warning") == 0 or verdict != "ok"


def test_junit_and_the_step_summary(suite, tmp_path):
    summary = tmp_path / "summary.md"
    summary.write_text("earlier step\n")
    done = run(
        ["check", suite(GOOD + BAD), "--target", "h200", "--format", "junit"], env={"GITHUB_STEP_SUMMARY": str(summary)}
    )
    tests = ElementTree.fromstring(done.stdout).findall("testsuite/testcase")
    assert [(test.get("name"), test.find("failure") is not None) for test in tests[1:3]] == [
        ("stem [wgrad]", False),
        ("bad [fwd]", True),
    ]
    assert "--filter 4,8,3,3" in tests[2].find("failure").text
    assert summary.read_text().startswith("earlier step\n## cudnndiag: failed")


def test_a_baseline_excuses_only_what_it_has(suite):
    old = suite(run(["check", suite(GOOD + BAD), "--target", "h100", "--format", "json"]).stdout, "old.json")
    same = check(suite(GOOD + BAD), H200, baseline=old)
    assert (same.verdict, "3 no worse than the baseline" in same.summary) == ("ok", True)
    assert ElementTree.fromstring(same.render("junit")).find("testsuite").get("skipped") == "3"
    assert check(suite(GOOD + BAD + BAD.replace("[4, 3", "[4, 5")), H200, baseline=old).verdict == "failed"
    with pytest.raises(InputError, match="is no report"):
        check(suite(GOOD), H200, baseline=suite("[]", "other.json"))


def test_a_baseline_does_not_excuse_another_failure(suite):
    layer = suite("[[conv]]\nshape = [2, 8, 9, 9]\ndtype = 'bf16'\nscale-type = 'f64'")
    old = suite(check(layer, H200).render("json"), "old.json")
    assert [check(layer, Settings(target=name), baseline=old).verdict for name in ("h100", "sm75")] == ["ok", "failed"]


def test_two_versions(suite):
    code, report = report_of(
        [
            "check",
            str(suite(GOOD)),
            "--target",
            "h200",
            *(f"--cudnn={other_cudnn(each)}" for each in ("9.14.0", "8.9.7")),
        ]
    )
    assert code == 3
    assert {attempt["cudnn_version"] for attempt in report["convolutions"][0]["attempts"]} == {"9.14.0", "8.9.7"}


ENGINES = "".join(f"[[conv]]\nshape = [2, 8, 9, 9]\npass = 'fwd'\nengine = {engine}\n" for engine in (1, 0, 28))


def test_the_rest_go_on_after_a_crash(suite, tmp_path):
    code, report = report_of(["check", str(suite(ENGINES)), "--target", "h200"], env=sabotage(tmp_path, "os.abort()"))
    assert (code, [case["verdict"] for case in report["convolutions"]]) == (1, ["ok", "failed", "ok"])


def test_ctrl_c_still_prints_what_was_done(suite, tmp_path):
    with subprocess.Popen(
        [*COMMAND, "check", suite(ENGINES), "--target", "h200", "--format", "json"],
        env=ENVIRONMENT | sabotage(tmp_path, "time.sleep(99)"),
        stdout=subprocess.PIPE,
    ) as process:
        wait_for((tmp_path / "pid").exists)
        process.send_signal(signal.SIGTERM)
        report = json.load(process.stdout)
    assert (process.returncode, report["verdict"]) == (130, "undetermined")
    assert [case["verdict"] for case in report["convolutions"]] == ["ok", "undetermined", "undetermined"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (GOOD + BAD + "strides = 2", "case 2 ('bad'): there is no key 'strides'. Did you mean stride?"),
        (BAD + 'dtype = "f17"', "case 1 ('bad'): dtype takes f16"),
        (BAD + "pad = [1, 2, 3]", "(example: pad = [1,1])"),
        (BAD + 'transposed = "yes"', "true or false"),
        (BAD + 'expect = "chanel-mismatch"', "Did you mean channel-mismatch?"),
        (BAD + "expect = [1]", "expect takes"),
        (BAD.replace("conv", "convs"), "Did you mean conv?"),
        ("[conv]\nshape = [1, 2, 3]", "two brackets"),
        ("", "no [[conv]] or [[attention]] table"),
        (BAD + "pad = ", "not valid TOML"),
    ],
)
def test_a_mistake_names_the_case_and_the_key(text, words):
    with pytest.raises(InputError) as error:
        parse_suite(text, "suite.toml")
    assert words in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_suite_saved_on_windows(tmp_path, encoding):
    (tmp_path / "suite.toml").write_bytes(GOOD.replace("\n", "\r\n").encode(encoding))
    assert read_suite(tmp_path / "suite.toml").layers == parse_suite(GOOD, "").layers


@given(small_convs())
def test_a_written_suite_reads_the_same(conv):
    layers = [Layer('a "name"\n\u00e9', [conv], "failed")]
    assert parse_suite(suite_text(layers), "").layers == layers


def test_drawn_cases_are_valid_varied_and_seeded():
    cases = [draw("conv", 7, number, (), {}, Environment(sm=90)) for number in range(300)]
    assert all(conv.well_formed for conv in cases)
    assert len(set(cases)) == 300
    assert cases[5] == draw("conv", 7, 5, (), {}, Environment(sm=90)) != draw("conv", 8, 5, (), {}, Environment(sm=90))
    assert {
        draw("conv", 7, number, (), {"dtype": "f16", "pass": "wgrad"}, Environment(sm=90)).pass_ for number in range(20)
    } == {"wgrad"}


def test_drawn_cases_stay_near():
    near = convs_of("--shape 8,64,28,28 --stride 2 --dtype bf16")
    cases = [draw("conv", 0, number, near, {}, Environment(sm=90)) for number in range(100)]
    assert cases[:3] == near
    assert all(conv.well_formed and conv.dtype == "bf16" and conv.x[1] <= 256 for conv in cases)
    assert len(set(cases)) > 50


def test_a_baseline_does_not_excuse_another_cause(suite):
    layer = suite("[[attention]]\nshape = [4096, 64, 8192, 128]\ndtype = 'f16'")
    old = suite(check(layer, H200).render("json"), "old.json")
    same, other = (check(layer, Settings(target=name), baseline=old) for name in ("h100", "t4"))
    assert [(each.verdict, codes(each)[0]) for each in (same, other)] == [
        ("ok", "out-of-memory"),
        ("failed", "unsupported-gpu"),
    ]


@pytest.mark.parametrize("part", ["engines_precompiled", "heuristic", "cnn"])
def test_a_prediction_does_not_pass_an_installation_that_lacks_a_part(suite, tmp_path, part):
    installation = Installation(tmp_path / "env")
    installation.part(part).unlink()
    settings = Settings(python=installation.python, target="h200")
    for report in (check(suite(GOOD), settings), diagnose(convs_of("--shape 2,8,9,9"), settings)):
        assert (report.verdict, codes(report)[0], part in report.findings[0].message) == (
            "failed",
            "missing-library",
            True,
        )
        assert "predicted to run" not in report.summary


def test_only_attention_needs_nvrtc(suite, tmp_path):
    installation = Installation(tmp_path / "env")
    shutil.rmtree(installation.site / "nvidia/cuda_nvrtc")
    settings = Settings(python=installation.python, target="h200")
    report = check(suite(GOOD + "[[attention]]\nshape = [2, 8, 128, 64]"), settings)
    assert (report.verdict, "libnvrtc" in report.summary) == ("failed", True)
    assert check(suite(GOOD), settings).verdict == "ok"


@pytest.mark.parametrize("flags", ["--filter 16,4,3,3 --groups 1", "--filter 8,8,3,3 --groups 0"])
def test_another_layer_than_the_one_described_fails(flags):
    report = diagnose(convs_of(f"--shape 2,8,16,16 {flags}"), H200)
    assert (report.verdict, codes(report)[0], report.cases[0].verdict) == ("failed", "groups-inferred", "failed")
    assert {diagnose(convs_of(fix.command), H200).verdict for fix in report.findings[0].fixes} == {"ok"}
