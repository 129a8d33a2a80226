"""Configuration, the real cuDNN's log, the parsed configuration, its printed command: the same configuration."""

import json
import subprocess
import sys

import pytest
from hypothesis import given

from cudnndiag import diagnose_log
from cudnndiag.live.workers.child import logging_variables
from tests.support import ENVIRONMENT, conv_of, without_driver
from tests.support.c_programs import cudnn_folder
from tests.support.strategies import small_convs

# With a null handle the legacy execution calls still log all their arguments.
LEGACY_CALLER = """
import contextlib, json, sys
from cudnndiag.ops.conv.conv import Conv
from cudnndiag.ops.conv.device import legacy_api
from cudnndiag.worker import library
cudnn = library.Cudnn(sys.argv[1])
for line in sys.stdin:
    conv = Conv.from_message(json.loads(line))
    pointers = dict.fromkeys(("w", "y", "z", "bias"), 1 << 32) | {"x": (1 << 32) + conv.offset}
    with contextlib.ExitStack() as cleanup, contextlib.suppress(library.RefusalError):
        legacy_api.LegacyPlanner(cudnn, conv, cleanup).execute(conv.algo, pointers, 1 << 33, conv.workspace)
    print(flush=True)
"""


def same_memory(first, second):
    """With one channel or one pixel, two layouts have the same strides."""

    def laid_bare(conv):
        strides = {f"{name}_strides": tensor.strides for name, tensor in conv.tensors.items()}
        return conv.laid_out("nchw").but(**strides)

    return laid_bare(first) == laid_bare(second)


@pytest.fixture(scope="module")
def legacy_log(tmp_path_factory):
    file = tmp_path_factory.mktemp("legacy") / "cudnn.log"
    words = [sys.executable, "-c", LEGACY_CALLER, cudnn_folder() / "libcudnn.so.9"]
    with subprocess.Popen(
        words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT | logging_variables(file)
    ) as caller:

        def log_of(conv):
            start = file.stat().st_size if file.exists() else 0
            print(json.dumps(conv.to_message()), file=caller.stdin, flush=True)
            assert caller.stdout.readline()
            return file.read_bytes()[start:].decode()

        yield log_of


@given(conv=small_convs(least_axes=2, apis=["legacy"]))
def test_legacy(legacy_log, conv):
    conv = conv.but(algo=1, workspace=4096, math="tensor-op", bias=bool(conv.activation))
    logged = next(case for case in diagnose_log(text=legacy_log(conv)).convolutions if case.command)
    assert same_memory(conv_of(logged.command), conv)


@without_driver
@given(conv=small_convs(least_axes=2, apis=["graph"], dtypes=["f16", "bf16", "f32"]))
def test_graph(h200, tmp_path_factory, conv):
    conv = conv.but(offset=0, alignment=32, bias=bool(conv.activation))
    child = h200.worker._child
    start = child.trace.stat().st_size if child.trace.exists() else 0
    for attempt in h200.run(conv, traced=True).working:
        conv = conv.through("graph", attempt.id, attempt.knobs)
    (logged,) = diagnose_log(text=child.trace_between(start, None, 1 << 30)).convolutions
    assert same_memory(conv_of(logged.command), conv)
