"""The verification kernels against NumPy, and each kind of planted damage: on the CPU, and on a GPU if there is one."""

from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given

from cudnndiag.core.results.evidence import Attempt
from cudnndiag.live.session import _judged
from cudnndiag.ops.conv.conv import RESULTS
from cudnndiag.ops.conv.device.bench import MOST_SUMS, SOURCE, ConvBench
from cudnndiag.ops.conv.device.task import TASK
from cudnndiag.ops.conv.exactness import bias_gradient_as_conv
from cudnndiag.rules.attempts.numerics import kind_of
from cudnndiag.worker import compiler
from cudnndiag.worker.job import Job
from cudnndiag.worker.task import Machine
from cudnndiag.worker.verify.bench import Buffer
from tests.support import conv_of, reference
from tests.support.strategies import small_convs

LAYER = "--shape 2,6,7,8 --filter 10,6,3,2 --pad 1 --pass fwd"


@contextmanager
def armed(device, conv, **options):
    """Everything up to the execution, with NumPy's result ready to stand in for cuDNN's."""
    with ExitStack() as cleanup:
        bench, workspace = ConvBench(device, conv, cleanup, **options), Buffer(device, cleanup, 100)
        bench.prepare()
        bench.arm(workspace)
        name = RESULTS[conv.pass_]
        with np.errstate(invalid="ignore"):
            values = reference.right_result(device, conv, bench.pointers)
        run = SimpleNamespace(values=values, pointers=bench.pointers, workspace=workspace, bench=bench)
        run.end = bench.pointers[name] + conv.tensor(name).bytes
        run.write = lambda skip=None: reference.write(device, bench.pointers[name], conv.tensor(name), run.values, skip)
        run.inspect = lambda notes=(): bench.inspect(workspace, notes)[0]
        yield run


def kind(check):
    return kind_of(Attempt("graph", "wrong", check=check))


@given(conv=small_convs())
def test_the_kernels_agree_with_numpy(device, conv):
    with armed(device, conv) as run:
        run.write()
        check = run.inspect()
    assert not check.damaged
    assert check.peak == np.abs(run.values).max()


@pytest.mark.parametrize("pass_", ["fwd", "dgrad", "wgrad"])
@pytest.mark.parametrize("most_sums", [MOST_SUMS, 64])
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "f64", "i8"])
def test_one_wrong_element_is_found_and_placed(device, monkeypatch, pass_, most_sums, dtype):
    monkeypatch.setattr("cudnndiag.ops.conv.device.bench.MOST_SUMS", most_sums)
    with armed(device, conv_of(LAYER.replace("fwd", pass_) + f" --dtype {dtype}")) as run:
        position = tuple(size - 1 for size in run.values.shape)
        run.values[position] += 1
        run.write()
        check = run.inspect()
    assert (check.wrong, check.unwritten, check.nan, check.strays, check.max_error) == (1, 0, 0, (), 1)
    assert check.example == (position, run.values[position], run.values[position] - 1)
    assert check.bounds == (position, position)
    assert kind(check) == "wrong-result"


@pytest.mark.parametrize("dtype", ["f16", "f64", "i8"])
def test_one_unwritten_element(device, dtype):
    with armed(device, conv_of(f"{LAYER} --dtype {dtype}")) as run:
        run.write(skip=(1, 9, 2, 3))
        check = run.inspect()
    assert (check.wrong, check.unwritten, check.nan, check.example.position) == (0, 1, 0, (1, 9, 2, 3))
    assert kind(check) == "unwritten-output"


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_one_element_that_is_not_finite(device, value, dtype):
    with armed(device, conv_of(f"{LAYER} --dtype {dtype}")) as run:
        run.values[0, 1, 2, 3] = value
        run.write()
        check = run.inspect(["FFT"])
    assert (check.wrong, check.unwritten, check.nan, check.example.got) == (0, 0, 1, None)
    assert kind(check) == "nan-output"


@pytest.mark.parametrize(
    ("place", "address", "offset"),
    [
        ("after the result", lambda run: run.end, 2 * 10 * 7 * 9 * 4),
        ("before the result", lambda run: run.pointers["y"] - 1, -1),
        ("after the workspace", lambda run: run.workspace.address + 100, 100),
        ("before the workspace", lambda run: run.workspace.address - 7, -7),
        ("in an input", lambda run: run.pointers["w"] + 5, 5),
    ],
)
def test_one_stray_byte(device, place, address, offset):
    with armed(device, conv_of(LAYER)) as run:
        run.write()
        device.write(address(run), b"\x07")
        check = run.inspect()
    assert (check.bad, check.strays) == (0, ((place, 1, offset),))
    assert kind(check) == "out-of-bounds-write"


def test_a_write_into_a_gap_of_the_result(device):
    with armed(device, conv_of(f"{LAYER} --output-strides 700,70,10,1")) as run:
        run.write()
        device.write(run.pointers["y"] + 9 * 4, b"\0\0\0\0")
        assert run.inspect().strays == (("in the gaps of the result", 4, 36),)


def test_rounding_is_allowed_only_to_engines_that_round(device):
    with armed(device, conv_of(LAYER)) as run:
        run.values += 0.01
        run.write()
        assert not run.inspect(["WINOGRAD"]).damaged
        assert run.inspect(["TENSOR_CORE"]).wrong == run.values.size


@pytest.mark.parametrize(
    ("everywhere", "at_one", "damaged"),
    [(0.01, 0, False), (0, 1e-5, False), (0, 0.5, True), (0, 1, True), (1, 0, True), (0.01, 9, True)],
)
def test_on_a_3x3_filter_unmarked_rounding_is_told_from_a_fault(device, everywhere, at_one, damaged):
    with armed(device, conv_of("--shape 2,64,7,8 --pass fwd")) as run:
        run.values += everywhere
        run.values[1, 2, 3, 4] += at_one
        run.write()
        assert run.inspect().damaged == damaged


@pytest.mark.parametrize("flags", ["--alpha 0.5", "--alpha 0.3", "--alpha 2 --dtype bf16"])
def test_a_lost_term_is_no_rounding_whatever_alpha_is(device, flags):
    conv = conv_of(f"--shape 2,64,7,8 --pass fwd {flags}")
    with armed(device, conv) as run:
        run.values += conv.alpha
        run.write()
        assert run.inspect().wrong == run.values.size


@pytest.mark.parametrize(("dtype", "largest"), [("bf16", 256), ("i8", 127), ("f16", 2048)])
def test_long_sums_stay_representable_and_informative(device, dtype, largest):
    with armed(device, conv_of(f"--shape 8,2,128,128 --filter 8,2,3,3 --pass wgrad --dtype {dtype}")) as run:
        run.write()
        check = run.inspect()
    assert check.informative
    assert not check.damaged
    assert largest / 8 < check.peak <= largest


@pytest.mark.parametrize(
    "flags", [f"{LAYER} --alpha 0", f"{LAYER} --alpha 0 --bias", f"{LAYER} --alpha 1e-9 --dtype f16"]
)
def test_a_result_without_the_sums_proves_nothing(device, flags):
    with armed(device, conv_of(flags)) as run:
        run.write()
        assert not run.inspect().informative


@pytest.mark.parametrize(("flags", "outcome"), [("", "ok"), ("--deterministic", "wrong")])
def test_a_result_that_varies_between_runs(device, flags, outcome):
    conv = conv_of(f"{LAYER} {flags}")
    request = {
        "operation": "conv",
        "problem": conv.to_message(),
        "api": "graph",
        "every": False,
        "timed": False,
        "traced": False,
    }
    job = Job(Machine(SimpleNamespace(unlogged=nullcontext), device, None, 0), TASK, request, print)
    drifts = iter((0.001, 0.002))
    with armed(device, conv) as run:

        def execute():
            run.values += next(drifts)
            run.write()

        measured = job._measure(device, run.bench, run.workspace, ("FFT",), execute)
    attempt = _judged(conv, Attempt("graph", "ok"), measured["check"])
    assert (attempt.outcome, attempt.check.varies, attempt.deterministic) == (outcome, True, False)
    assert outcome == "ok" or kind_of(attempt) == "unstable-result"


def test_the_bias_gradient_sums_over_all_but_the_channels(device):
    conv = bias_gradient_as_conv(conv_of(f"{LAYER} --dtype f16 --layout nhwc"))
    with armed(device, conv, x_is_ones=True) as run:
        run.values = reference.read(device, run.pointers["y"], conv.tensor("y")).sum((0, 2, 3)).reshape(conv.w)
        run.write()
        check = run.inspect()
    assert check.informative
    assert not check.damaged


def test_nvrtc_compiles_the_kernels_and_a_damaged_cache_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    image = compiler.kernel_image(SOURCE, 90, 13000)
    assert image.startswith(b"\x7fELF")
    (cached,) = compiler.cache_folder().iterdir()
    cached.write_bytes(cached.read_bytes()[:1000])
    assert compiler.kernel_image(SOURCE, 90, 13000) == image
    monkeypatch.setattr(compiler, "_compile", None)
    assert compiler.kernel_image(SOURCE, 90, 13000) == image
