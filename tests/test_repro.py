"""Printed programs. tests/gpu runs them; here they are compiled."""

import ast
import lzma
import os
import re
import shutil
import subprocess

import pytest

from cudnndiag import Settings, diagnose
from cudnndiag.core.results.evidence import Attempt
from cudnndiag.ops.conv import repro_c, repro_torch
from cudnndiag.ops.conv.graphs import graph_of
from tests.support import DATA, conv_of, convs_of, run
from tests.support.c_programs import compiled, cudnn_folder
from tests.support.graphs import graphs_in

LAYERS = [
    "--shape 2,8,9,9 --pass fwd --api legacy --bias --groups 2 --dtype f16 --beta 1 --math tensor-op",
    "--shape 2,8,9 --pass dgrad --api graph --stride 2 --dtype f64 --workspace-limit 1MiB",
    "--shape 2,8,9,9 --pass fwd --api graph --activation relu",
    "--shape 2,8,9,9 --pass fwd --api legacy --activation identity --scale-type f16",
    "--shape 2,8,5,6,7 --pass wgrad --engine 1 --knob TILE_SIZE=2 --offset 4",
    "--shape 2,8,9,9 --transposed --bias --pass fwd --api graph --layout nhwc --post-pad 1",
    "--shape 0,8,9,9 --filter 4,3,3 --pass fwd",
]
needs_compilers = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C and a C++ compiler")


def repro(flags, language):
    return diagnose(convs_of(flags), Settings(target="h200"), repro=language).convolutions[0].repro


@needs_compilers
@pytest.mark.parametrize("flags", LAYERS)
def test_the_program_is_valid_c_and_cpp(tmp_path, flags):
    source = repro(flags, "c")
    assert all(compiled(source, tmp_path, compiler).exists() for compiler in ("cc", "c++"))


@needs_compilers
def test_the_program_for_a_bias_gradient_that_hangs(tmp_path):
    attempt = Attempt("legacy", "timeout", step="bias-gradient")
    source = repro_c.program(conv_of("--shape 2,8,9,9 --bias --pass wgrad"), attempt, ["*/ int x;"])
    assert "cudnnConvolutionBackwardBias" in source
    assert "alarm(" in source
    compiled(source, tmp_path)


@needs_compilers
@pytest.mark.parametrize("flags", [LAYERS[1], LAYERS[2], LAYERS[4]])
def test_the_program_builds_the_workers_graph(h200, tmp_path, flags):
    conv, log = conv_of(flags).lifted(), tmp_path / "program.log"
    source = repro_c.program(conv, Attempt("graph", "ok"), [])
    program = compiled(source, tmp_path, more=[DATA.parent / "support/no_gpu.c", "-ldl"])
    variables = {"LD_LIBRARY_PATH": str(cudnn_folder()), "CUDNN_LOGLEVEL_DBG": "3", "CUDNN_LOGDEST_DBG": str(log)}
    done = subprocess.run([program], env=os.environ | variables, input="done", capture_output=True, text=True)
    assert "FAILED: " in done.stdout.partition("executing")[2], done.stdout  # nothing has written the result
    h200.run(conv, traced=True)
    h200.save_trace(tmp_path / "worker.log")
    (built,) = graphs_in(log.read_text())
    assert built in graphs_in((tmp_path / "worker.log").read_text())
    assert {each.uid for each in built.tensors} == {each.uid for each in graph_of(conv).graph.tensors}


def test_the_program_keeps_engine_knobs_strides_and_alignment():
    source = repro(
        "--shape 2,8,9,9 --pass fwd --engine 1 --knob TILE_SIZE=2 --input-strides 800,100,10,1 --offset 4", "c"
    )
    assert all(kept in source for kept in ("index = 1 ", "{CUDNN_KNOB_TYPE_TILE_SIZE, 2}"))
    assert re.search(r"Tensor x = \{.*\{800, 100, 10, 1\}, \d+, 4, 4, ", source)


@pytest.mark.parametrize("flags", LAYERS)
def test_the_script_is_valid_python(flags):
    assert ast.parse(repro(flags, "torch")).body


def test_the_script_keeps_the_memory_format_and_says_what_it_loses():
    script = repro("--shape 2,8,9,9 --layout nhwc --dtype f16 --compute f16 --engine 0 --pass fwd", "torch")
    assert "memory_format=torch.channels_last" in script
    assert "ENGINE = 0 " in script
    assert "#   - the compute type" in script


def test_the_script_forces_only_an_engine_that_matters():
    assert "ENGINE = None" in repro("--shape 2,8,9,9 --pass fwd", "torch")
    assert "#   - algorithm 1" in repro("--shape 2,8,9,9 --pass fwd --algo 1", "torch")
    wrong = Attempt("graph", "wrong", 70)
    script = repro_torch.program(conv_of("--shape 2,8,9,9 --pass wgrad"), wrong, ["$about"])
    assert all(words in script for words in ("# $about", "ENGINE = 70 ", '"operation": "ConvBwdFilter"'))


def test_the_script_reads_the_engine_from_a_real_log(tmp_path):
    script = ast.parse(repro("--shape 2,8,9,9 --pass fwd", "torch"))
    script.body = [node for node in script.body if getattr(node, "name", None) == "executed"]
    names = {"re": re, "log": tmp_path / "log"}
    exec(compile(script, "repro.py", "exec"), names)
    assert names["executed"]() == (False, [])
    names["log"].write_bytes(lzma.decompress((DATA / "logs/torch-wrong-engine-70.log.xz").read_bytes()))
    assert names["executed"]() == (True, [70])


def test_only_the_program_goes_to_standard_output():
    done = run("conv --shape 2,8,9,9 --filter 4,3,3,3 --target h200 --repro c")
    assert done.stdout.startswith("/*")
    assert done.stdout.endswith("}\n")
    assert done.stderr.startswith("FAILED")
