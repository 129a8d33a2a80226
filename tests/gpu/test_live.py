"""What a recording cannot show: real memory, real compilers and real frameworks."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cudnndiag import diagnose
from cudnndiag.core.results.evidence import FAULTS
from tests.support import codes, conv_of, convs_of, report_of, run
from tests.support.c_programs import compiled
from tests.test_gpu_runs import BAD_GRADIENT

pytestmark = pytest.mark.gpu


def run_program(words, **variables):
    return subprocess.run(words, capture_output=True, text=True, env=os.environ | variables, timeout=300)


def test_the_first_command_of_the_readme():
    code, report = report_of("conv --shape 32,64,56,56 --dtype f16")
    assert (code, report["verdict"], report["evidence"]) == (0, "ok", "executed")
    assert any("libcudnn_engines_precompiled" in file for file in report["environment"]["libraries"])


def test_a_hidden_gpu_is_an_error_of_the_environment():
    code, report = report_of("conv --shape 2,8,16,16", env={"CUDA_VISIBLE_DEVICES": ""})
    assert (code, codes(report)[0]) == (1, "no-device")


def test_a_device_that_is_not_there():
    done = run("conv --shape 2,8,16,16 --device 99")
    assert done.returncode == 2
    assert "--device 99 does not exist" in done.stderr


def test_tensors_larger_than_the_gpu(gpu):
    (attempt,) = gpu.run(conv_of("--shape 8192,64,512,512 --api graph --pass fwd")).attempts
    assert (attempt.outcome, attempt.shortage.of) == ("refused", "tensors")
    assert gpu.run(conv_of("--shape 2,8,16,16")).verdict == "ok"


def test_without_nvrtc_nothing_is_ok(tmp_path):
    hook = "from cudnndiag.worker import compiler; compiler.nvrtc_libraries = lambda near: []"
    (tmp_path / "sitecustomize.py").write_text(hook)
    variables = {"XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": f"{tmp_path}{os.pathsep}{Path(__file__).parents[2]}"}
    code, report = report_of("conv --shape 2,8,16,16", env=variables)
    assert (code, codes(report)) == (3, ["values-unchecked"])


def test_the_rest_go_on_after_an_engine_faults(older_cudnn):
    flags = "--shape 1,5,7,7 --filter 128,5,3,3 --pad 3 --stride 2 --pass fwd,dgrad --api graph --all"
    code, report = report_of(f"conv {flags} --cudnn {older_cudnn}")
    forward, backward = report["convolutions"]
    assert (code, backward["verdict"]) == (1, "ok")
    assert [each["id"] for each in forward["attempts"] if each["outcome"] in FAULTS] == [71]


needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@needs_compiler
@pytest.mark.parametrize("minimize", [None, 45])
def test_the_c_repro_fails_on_the_bad_version_only(tmp_path, gpu, older_cudnn, minimize):
    report = diagnose(convs_of(f"{BAD_GRADIENT} --engine 70"), minimize=minimize, repro="c")
    program = compiled(report.convolutions[-1].repro, tmp_path)
    bad, good = (run_program([program], LD_LIBRARY_PATH=str(folder)) for folder in (gpu.copy.folder, older_cudnn))
    assert (bad.returncode, good.returncode) == (1, 0), bad.stdout + good.stdout + report.render()
    assert bad.stdout.startswith("cuDNN 91900")
    assert "FAILED" in bad.stdout
    assert good.stdout.startswith("cuDNN 91400")


@needs_compiler
@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("--shape 2,8,9,9 --pass fwd --api legacy --bias --groups 2 --dtype f16 --beta 1", 0),
        ("--shape 2,8,9 --pass dgrad --api graph --stride 2 --dtype f64 --mode convolution --alpha 2", 0),
        ("--shape 2,8,5,6,7 --pass wgrad --api legacy --dtype bf16 --layout nhwc --groups 2 --dilation 2", 0),
        ("--shape 2,8,9,9 --pass fwd --api graph --activation relu --beta 1", 0),
        ("--shape 2,8,9,9 --pass fwd --api legacy --activation relu --dtype i8 --layout nhwc", 0),
        ("--shape 2,8,9,9 --pass fwd --scale-type f64", 1),
        ("--shape 2,8,9,9 --pass fwd --algo 7 --workspace 64", 1),
        ("--shape 2,8,9,9 --pass fwd --offset 4 --alignment 16", 1),
        ("--shape 2,8,9,9 --pass fwd --dtype i32", 1),
    ],
)
def test_the_c_repro_agrees_with_the_report(tmp_path, gpu, flags, code):
    report = diagnose(convs_of(flags), repro="c")
    done = run_program([compiled(report.convolutions[0].repro, tmp_path)], LD_LIBRARY_PATH=str(gpu.copy.folder))
    assert (report.exit_code(), done.returncode) == (code, code), done.stdout


def test_run_turns_no_engine_into_a_shape_and_a_cause():
    pytest.importorskip("torch")
    script = (
        "import torch; x = torch.ones(4, 4, 8, 8, device='cuda', dtype=torch.int32); torch.nn.functional.conv2d(x, x)"
    )
    code, report = report_of(["run", "--", sys.executable, "-c", script])
    (convolution,), finding = report["convolutions"], report["findings"][0]
    assert (code, finding["code"], finding["fixes"][0]["proof"]) == (1, "unsupported-type", "executed")
    assert (convolution["x"], convolution["dtype"], convolution["replay"]) == ([4, 4, 8, 8], "i32", "reproduced")
    assert any("libcudnn_graph" in file for file in report["environment"]["libraries"])


def test_doctor_names_both_versions_and_the_one_that_wins(older_cudnn, tmp_path):
    def copies(report):
        return {row["version"]: row["loads"] for row in report["sections"]["installations"]}

    code, report = report_of(f"doctor --save-device {tmp_path}/gpu.json")
    assert (code, copies(report)) == (0, {"9.19.0": True, "9.14.0": False})
    assert [[each["verified"] for each in case["attempts"]] for case in report["convolutions"]] == [[True], [True]]
    path = f"{older_cudnn}:{os.environ.get('LD_LIBRARY_PATH', '')}"
    _, changed = report_of("doctor", env={"LD_LIBRARY_PATH": path})
    # PyTorch's RPATH keeps its own dispatcher, and the engines then come from the other folder.
    assert (copies(changed), codes(changed)[0]) == ({"9.19.0": True, "9.14.0": False}, "mixed-installation")
    code, predicted = report_of(f"conv --shape 2,8,9,9 --target {tmp_path}/gpu.json")
    assert (code, predicted["evidence"], predicted["environment"]["gpu"]) == (
        0,
        "predicted",
        report["environment"]["gpu"],
    )


@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="fills the GPU, so it must run alone")
def test_a_full_gpu_is_named_with_its_holder():
    from cudnndiag.worker.gpu import Gpu

    gpu = Gpu(0)
    gpu.open_context()
    held = gpu.allocate(gpu.free_memory() - (64 << 20))
    try:
        for command in ("doctor", "conv --shape 2,8,9,9"):
            code, report = report_of(command)
            assert (code, codes(report)[0]) == (1, "gpu-full")
            assert "holds" in " ".join(report["findings"][0]["details"]), report["findings"][0]
    finally:
        gpu.release(held)


def test_the_suite_of_a_hunt_reproduces_its_failures(tmp_path):
    code, report = report_of(f"hunt {BAD_GRADIENT} --budget 15 --jobs 2 --cases 4", cwd=tmp_path)
    assert (code, "cudnndiag-hunt.toml" in report["notices"][0]) == (1, True)
    code, checked = report_of(f"check {tmp_path}/cudnndiag-hunt.toml")
    assert (code, {case["verdict"] for case in checked["convolutions"]}) == (1, {"failed"})
