"""A log holds no values, so a line that calls them wrong bars an ok. Every line here was made up for this file."""

import pytest

from cudnndiag import diagnose_log
from tests.test_log import execution

HEALTHY = execution().replace("v90100", "v0000") + "\n"
FAILED = [
    "The gradients are wrong.",
    "Wrong result at index 0",
    "output is wrong: all zero",
    "There were 3 incorrect outputs.",
    "Conv2d produces incorrect output on H100",
    "Found 512 wrong values",
    "- The final convolution layer output is incorrect",
    "wrong value: 0, expected 1",
    "Testing the convolution... FAILED",
    "Checking layer 2: wrong result",
    "0 passed, 10 failed",
    "You can see that the results are wrong",
    "conv3 [32,64,56,56] -> wrong result (diff=3.2e+1)",
    '{"layer": 3, "status": "wrong result"}',
    "cuDNN can produce wrong results with this shape",
    "Not sure why results are wrong",
    "No idea why the output is wrong",
    "test.py:44: incorrect output at [0,3,2]",
    "results do not match the reference",
    "Mismatch at index 5: 1.0 != 2.0",
    "Mismatched elements: 120 / 4096 (2.9%)",
    "Tensor-likes are not close!",
    "TEST FAILED",
    "Test failed!",
    "Verification FAILED",
    "[  FAILED  ] Conv.Forward (12 ms)",
    "FAILED tests/test_conv.py::test_x",
    "1 failed, 3 passed in 2.1s",
    "allclose: False",
    "torch.allclose(a, b) = False",
    "Result check: FAIL",
    "outputs differ from the CPU reference",
    "the output is garbage",
    "output is all zeros",
    "Output contains NaN",
    "wrong answer at 5",
    "The gradient was wrong",
    "outputs were incorrect",
    "result: WRONG",
    "Numerical error too large: 3.2",
]
PASSED = [
    "There were 0 incorrect outputs.",
    "None of the results are wrong",
    "Wrong results for 0 of 100 tests",
    "Checking if results are wrong...",
    "Incorrect results: False",
    "Number of wrong answers: 12 of 10000",
    "There were no wrong results.",
    "# FAIL:  0",
    "test result: ok. 3 passed; 0 failed; 0 ignored",
    "100% tests passed, 0 tests failed out of 4",
    "assert torch.allclose(a, b, equal_nan=False)",
    "Mismatched elements: 0 / 4096",
    "0 failed, 3 passed",
    "failed=0",
    "Test passed!",
    "allclose: True",
    "results match the reference",
    "UserWarning: this might lead to incorrect results",
    "Note: reduced precision may give incorrect results.",
    "accuracy 0.93, wrong predictions: 70",
    "mismatches: 0",
    "no mismatch found",
    "Failures: 0",
]


@pytest.mark.parametrize("line", FAILED)
def test_a_failed_check_beside_a_healthy_log_is_quoted(line):
    report = diagnose_log(text=f"{HEALTHY}{line}\n")
    assert (report.verdict, report.findings[0].details) == ("undetermined", [" ".join(line.split())])


@pytest.mark.parametrize("line", PASSED)
def test_a_check_that_passes_or_a_mere_warning_leaves_the_log_ok(line):
    assert diagnose_log(text=f"{HEALTHY}{line}\n").verdict == "ok"


@pytest.mark.parametrize("line", ["Found {} wrong values", "{} failed, 3 passed", "Mismatched elements: {} / 9"])
def test_a_count_that_comes_again_is_read_in_long_output(line):
    steps = "".join(f"step {step} loss 0.5\n" for step in range(30_000))
    log = f"{HEALTHY}{steps}{line.format(0)}\n{steps}"
    verdicts = [diagnose_log(text=f"{log}{line.format(count)}\n{steps}").verdict for count in (0, 7)]
    assert verdicts == ["ok", "undetermined"]
