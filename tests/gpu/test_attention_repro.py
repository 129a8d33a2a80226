"""Attention's printed programs, run for real. The faults are those of cuDNN 9.19.0 on Hopper."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

from cudnndiag import diagnose
from tests.support import convs_of
from tests.support.c_programs import compiled, cudnn_folder

pytestmark = pytest.mark.gpu

BIAS_FAULT = "--shape 2,4,128,64 --bias-shape 2,1,1,128 --pass bwd"
SHRUNK = f"{BIAS_FAULT} --dtype bf16"  # the same again, with --minimize
SLICED_MASK = "--shape 2,4,128,64 --bias-shape 2,4,128,128 --bias-offset 2 --pass fwd"
IN_C = {
    BIAS_FAULT: 1,
    SHRUNK: 1,
    SLICED_MASK: 1,
    "--shape 2,4,128,64 --pass fwd": 0,
    "--shape 2,4,200,64 --kv-heads 2 --mask causal --window 50 --dtype f16 --pass bwd": 0,
    "--shape 2,2,70,32 --kv-length 90 --value-dim 64 --kv-lengths 90,11 --query-lengths 9,70 --pass fwd --stats": 0,
    "--shape 2,4,128,64 --bias-shape 2,1,128,128 --bias-strides 128,128,0,1 --layout bhsd --pass bwd": 0,
    "--shape 2,2,128,64 --dropout 0.25 --pass bwd": 0,
    "--shape 2,16,1024,128 --mask causal --pass bwd": 0,
}
IN_TORCH = {
    BIAS_FAULT: 0,  # PyTorch expands the bias
    SLICED_MASK: 1,
    "--shape 2,4,128,36 --pass fwd": 1,
    "--shape 2,4,256,64 --kv-heads 2 --mask causal --dtype f16 --pass bwd": 0,
    "--shape 2,2,64,64 --kv-length 128 --mask causal-bottom-right --kv-lengths 128,40 --pass bwd": 0,
    "--shape 2,2,128,64 --dropout 0.25 --pass fwd": 3,
}


def source_of(flags, language):
    minimize = 15 if flags == SHRUNK else None
    report = diagnose(convs_of(f"cudnndiag attention {flags}"), minimize=minimize, repro=language)
    (case,) = (case for case in report.cases if case.repro)
    assert bool(case.minimized) == bool(minimize), report.render()
    return case.repro


def finished(words, **variables):
    return subprocess.run(words, capture_output=True, text=True, env=os.environ | variables, timeout=120)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """All at once, since compiling and starting take most of the time."""
    folders = {flags: tmp_path_factory.mktemp("program") for flags in IN_C}
    libraries = [cudnn_folder(), *sorted(cudnn_folder().parents[1].glob("*/lib")), os.environ.get("LD_LIBRARY_PATH")]
    path = os.pathsep.join(map(str, filter(None, libraries)))

    def in_c(flags):
        return finished([compiled(source_of(flags, "c"), folders[flags])], LD_LIBRARY_PATH=path)

    def in_torch(flags):
        return finished([sys.executable, "-c", source_of(flags, "torch")])

    with ThreadPoolExecutor(len(IN_C) + len(IN_TORCH)) as pool:
        futures = {("c", flags): pool.submit(in_c, flags) for flags in IN_C if shutil.which("cc")}
        return futures | {("torch", flags): pool.submit(in_torch, flags) for flags in IN_TORCH if find_spec("torch")}


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(("flags", "code"), IN_C.items())
def test_the_c_program_fails_just_where_cudnn_does(running, flags, code):
    done = running["c", flags].result()
    assert done.returncode == code, done.stdout + done.stderr
    sign = "misaligned address" if flags == SLICED_MASK else "FAILED: " if code else "ok: 0 elements are wrong"
    assert sign in done.stdout or (flags == SLICED_MASK and "cudnnBackendExecute" in done.stdout), done.stdout
    assert ("(within " in done.stdout) == (flags in (BIAS_FAULT, SHRUNK)), done.stdout
    assert "does not offer" not in done.stdout


@pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")
@pytest.mark.parametrize(("flags", "code"), IN_TORCH.items())
def test_the_script_fails_just_where_pytorch_does(running, flags, code):
    done = running["torch", flags].result()
    assert done.returncode == code, done.stdout + done.stderr
    assert ("finished with PyTorch" in done.stdout) == (code != 1), done.stdout + done.stderr
    assert code != 1 or "RuntimeError" in done.stderr or "AcceleratorError" in done.stderr, done.stderr
