"""Our reference kernels against a plain NumPy attention: its rounding passes, and planted faults do not."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from cudnndiag.core.tensor import Tensor
from cudnndiag.ops.attention.attention import dense_strides
from cudnndiag.ops.attention.device.bench import AttentionBench
from cudnndiag.ops.attention.graphs import graph_of
from cudnndiag.worker.verify.bench import Buffer
from tests.support import convs_of, reference
from tests.support.attention_reference import results, visible

LONG = "--shape 1,1,2048,16 --dtype bf16"


@contextmanager
def armed(device, flags, pass_):
    """Everything up to the execution. `inspect` takes NumPy's results in place of cuDNN's."""
    (attention,) = (each for each in convs_of(f"cudnndiag attention {flags}") if each.pass_ == pass_)
    given = {}
    with ExitStack() as cleanup:

        def mask(buffers):
            given["kept"] = (np.random.default_rng(0).random(attention.scores) >= attention.dropout).astype(float)
            tensor = Tensor(attention.scores, dense_strides(attention.scores), "f32")
            buffer = Buffer(device, cleanup, tensor.bytes)
            reference.write(device, buffer.address, tensor, given["kept"])
            return buffer

        bench = AttentionBench(device, attention, graph_of(attention, 91900), cleanup, mask)
        bench.prepare()
        assert bench.unchecked is None
        workspace = Buffer(device, cleanup, 64)
        bench.arm(workspace)
        for role, tensor in attention.tensors.items():
            if role not in attention.results:
                given[role] = reference.read(device, bench.buffers[role].address, tensor)

        def inspect(values, skip=None):
            for role in attention.results:
                reference.write(device, bench.buffers[role].address, attention.tensor(role), values[role], skip)
            return bench.inspect(workspace, ())[0]

        yield SimpleNamespace(attention=attention, given=given, inspect=inspect, bench=bench, workspace=workspace)


@pytest.mark.parametrize("pass_", ["fwd", "bwd"])
@pytest.mark.parametrize(
    "flags",
    [
        "--shape 2,3,37,64",
        "--shape 2,4,50,72 --kv-heads 2 --kv-length 81 --value-dim 40 --dtype f16 --layout bhsd --mask causal",
        "--shape 1,2,33,8 --kv-length 300 --mask causal-bottom-right --window 17",
        "--shape 2,2,40,136 --window 1 --mask causal --scale 1 --dtype f16",
        "--shape 2,2,40,16 --window 9 --bias-shape 2,1,1,40 --scale -0.01",
        "--shape 1,2,20,16 --bias-shape 1,2,20,20 --bias-strides 0,1000,24,1 --bias-offset 2 --dtype f16",
        "--shape 3,2,30,24 --kv-length 20 --query-lengths 30,7,0 --kv-lengths 5,20,3 --mask causal-bottom-right",
        "--shape 2,2,48,32 --dropout 0.3 --mask causal --kv-heads 1",
        "--shape 1,1,1,64 --kv-length 700 --dtype f16",
    ],
)
def test_rounding_passes(device, flags, pass_):
    with armed(device, flags, pass_) as run:
        check = run.inspect(results(run.attention, run.given, visible(run.attention)))
    assert (check.damaged, check.informative) == (False, True)
    assert check.tolerance_used < 0.7


@pytest.mark.parametrize("pass_", ["fwd", "bwd"])
@pytest.mark.parametrize(
    ("flags", "shifts"),
    [
        (f"{LONG} --mask causal", "shift_keys"),
        (f"{LONG} --mask causal --window 1024", "shift_window"),
        (f"{LONG} --kv-lengths 2040", "shift_keys"),
    ],
)
def test_one_key_too_many_or_too_few_shows_even_in_the_longest_rows(device, flags, shifts, pass_):
    with armed(device, flags, pass_) as run:
        right = visible(run.attention)
        assert not run.inspect(results(run.attention, run.given, right)).damaged
        for shift in (1, -1):
            seen = right.copy()
            seen[:, :, -65:-1] = visible(run.attention, **{shifts: shift})[:, :, -65:-1]
            check = run.inspect(results(run.attention, run.given, seen))
            assert check.damaged_tensors[0] == run.attention.results[0]
            assert check.bounds[0][2] >= 2048 - 65


@pytest.mark.parametrize("pass_", ["fwd", "bwd"])
def test_an_ignored_bias_and_the_wrong_head_of_a_group_show(device, pass_):
    with armed(device, "--shape 1,4,200,32 --kv-heads 2 --bias-shape 1,1,1,200", pass_) as run:
        seen = visible(run.attention)
        assert run.inspect(results(run.attention, run.given | {"bias": 0}, seen)).wrong
        check = run.inspect(results(run.attention, run.given, seen, heads_of=np.array([0, 0, 0, 1])))
    assert (check.bounds[0][1], check.bounds[1][1]) == (2, 2)


def test_one_unwritten_row_is_found(device):
    with armed(device, "--shape 2,2,100,64 --pass fwd", "fwd") as run:
        check = run.inspect(results(run.attention, run.given, visible(run.attention)), skip=(1, 0, 77))
    assert (check.unwritten, check.wrong, check.bounds) == (64, 0, ((1, 0, 77, 0), (1, 0, 77, 63)))
    assert check.example.position == (1, 0, 77, 0)


def test_some_queries_have_only_very_negative_scores(device):
    with armed(device, "--shape 1,2,64,64", "fwd") as run:
        highest = (run.given["q"] @ run.given["k"].swapaxes(2, 3) / 8).max(3)
        values = results(run.attention, run.given, visible(run.attention))
        values["o"][highest < -100] = np.nan  # as from a kernel that does not subtract the highest score
        assert 0 < run.inspect(values).nan < values["o"].size / 2


def test_a_write_outside_the_result_and_into_an_input_are_found(device):
    with armed(device, "--shape 1,2,16,16", "bwd") as run:
        dk, v = run.bench.buffers["dk"], run.bench.buffers["v"]
        device.write(dk.address + dk.size + 2, b"\0\0")
        device.write(v.address + 6, b"\0\0")
        strays = run.inspect(results(run.attention, run.given, visible(run.attention))).strays
    assert strays == (("after a result", 2, dk.size + 2), ("in an input", 2, 6))
