"""The worker's use of the driver and of NVRTC, through each of the CUDA bindings, on stand-ins for the driver."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from cudnndiag.worker import compiler, nvrtc
from tests.support import ENVIRONMENT, ROOT, codes, report_of, run
from tests.support.tiny_cudnn import library, write_files

STAND_IN = Path(__file__).with_name("support") / "stand_in_driver.c"
HEADERS = [header.parent for entry in sys.path for header in Path(entry).glob("nvidia/*/include/cuda.h")]
CONV = "conv --shape 2,8,9,9 --pass fwd"
# The bindings choose their driver once, so each test has a process of its own.
OPEN_GPU = """
import ctypes, pathlib, pytest
from cuda import bindings
from cudnndiag.worker import gpu as gpu_module
from cudnndiag.worker.driver_probe import probe_driver
from cudnndiag.worker.gpu import DeviceError, Gpu, OutOfMemoryError

class Numbers(ctypes.Structure):
    _fields_ = [(name, ctypes.c_uint64) for name in ("first", "second", "third")]

version, gpu = probe_driver(), Gpu(0)
gpu.open_context()
"""


def unavailable(reason):
    if os.environ.get("CUDNNDIAG_REQUIRE_BINDINGS") == "1":
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "kernel.cu").write_text('extern "C" __global__ void count_threads(long *count) { ++*count; }')
    return tmp_path / "kernel.cu"


@pytest.fixture
def driver(tmp_path):
    """Gives a function for the variables that put a stand-in in the driver's place."""
    if not (shutil.which("gcc") and HEADERS):
        unavailable("needs a C compiler and cuda.h")

    def variables(version, *flags):
        built = library(STAND_IN.read_text(), f"-DVERSION={version}", f"-I{HEADERS[0]}", *flags)
        return {"LD_LIBRARY_PATH": str(write_files(tmp_path / "driver", {"libcuda.so.1": built}))}

    return variables


@pytest.fixture(params=["installed", "12.9.4", "13.0", "13"])
def bindings(request):
    """The start of their version, and the variables that choose them."""
    if request.param == "installed":
        return "", {}
    folder = Path(sys.prefix, "other-bindings", request.param)
    if not folder.is_dir():
        unavailable(f"needs cuda-bindings {request.param} as .ci/run installs them")
    return request.param, {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"}


def printed_with_gpu(script, variables, folder):
    variables = ENVIRONMENT | variables | {"XDG_CACHE_HOME": str(folder)}
    words = [sys.executable, "-c", OPEN_GPU + script]
    done = subprocess.run(words, env=variables, cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("version", [12000, 12040, 13000])
def test_a_driver_runs_and_times_a_kernel(driver, bindings, version, tmp_path):
    release, variables = bindings
    script = f"""
assert bindings.__version__.startswith({release!r})
kernels = gpu.kernels(pathlib.Path("kernel.cu"))
assert (gpu.name, gpu.sm, gpu.driver_version, version, kernels.missing) == ("Stand-in", 86, {version}, {version}, None)
assert (gpu.total_memory, gpu.free_memory()) == (24 << 30, 5 << 30)
address, numbers = gpu.allocate(4096), Numbers()
gpu.set_bytes(address, 0xFF, 4096)
gpu.write(address + 16, bytes([7, 0, 0, 0, 0, 0, 0, 0]))
assert gpu.timed(lambda: kernels.launch("count_threads", 1000, Numbers(address))) == 1.5
gpu.read(address, numbers)
gpu.release(address)
assert (numbers.first, numbers.second, numbers.third) == (1024, 2**64 - 1, 7)
with pytest.raises(OutOfMemoryError):
    gpu.allocate(6 << 30)
with pytest.raises(DeviceError, match="987"):
    gpu.allocate(13)
with pytest.raises(DeviceError, match="CUDA_ERROR_INVALID_VALUE"):
    kernels.launch("no_such_kernel", 1, Numbers(address))
with pytest.raises(DeviceError, match="cuDeviceGetPCIBusId"):
    gpu._text(bindings.driver.cuDeviceGetPCIBusId)
print("libnvrtc" in pathlib.Path("/proc/self/maps").read_text())
"""
    assert printed_with_gpu(script, driver(version) | variables, tmp_path) == "False"


@pytest.mark.parametrize(
    ("integrated", "available_gib", "free_gib"),
    [(True, 20, 20), (True, 30, 24), (True, 2, 5), (True, None, 5), (False, 20, 5)],
)
def test_the_page_cache_is_free_only_for_an_integrated_gpu(driver, tmp_path, integrated, available_gib, free_gib):
    variables = driver(12040)
    if available_gib:
        (tmp_path / "meminfo").write_text(f"MemFree:         5242880 kB\nMemAvailable:   {available_gib << 20} kB\n")
    if integrated:
        variables["STAND_IN_IS_INTEGRATED"] = "1"
    script = "gpu_module.MEMINFO = pathlib.Path('meminfo'); print(gpu.free_memory())"
    assert printed_with_gpu(script, variables, tmp_path) == str(free_gib << 30)


def test_a_command_reaches_the_gpu_whatever_stream_the_bindings_are_told_to_use(driver, bindings):
    variables = driver(12000) | bindings[1] | {"CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}
    _, report = report_of(CONV, env=variables)
    assert (report["environment"]["gpu"], report["environment"]["driver_version"]) == ("Stand-in", "12.0")
    assert report["findings"][0]["call"] == "cudnnCreate"  # cuDNN itself takes no stand-in
    assert run(f"{CONV} --device 1", env=variables).returncode == 2


@pytest.mark.parametrize(
    ("damage", "code", "words"),
    [
        (lambda built: b"", "driver-unusable", "file too short"),
        (lambda built: built.replace(b"libc.so.6", b"libC.so.6"), "driver-unusable", "libC.so.6"),
        (lambda built: library(), "driver-unusable", "has no function cuInit"),
        (34, "driver-unusable", "take the stubs folder off"),
        (803, "driver-unusable", "differ in version"),
        (987, "driver-unusable", "CUDA error 987"),
        (100, "no-device", "shows no GPU"),
    ],
)
def test_a_damaged_driver_is_not_taken_for_none(driver, tmp_path, damage, code, words):
    if callable(damage):
        variables, file = driver(13000), tmp_path / "driver/libcuda.so.1"
        file.write_bytes(damage(file.read_bytes()))
    else:
        variables = driver(13000, f"-DINIT_STATUS={damage}")
    exit_code, report = report_of(CONV, env=variables)
    (finding,) = (each for each in report["findings"] if each["code"] == code)
    assert (exit_code, words in " ".join([finding["message"], *finding["details"]])) == (1, True)


def test_a_driver_for_cuda_11_is_named_and_doctor_holds_it_against_cudnn(driver):
    exit_code, report = report_of(CONV, env=driver(11080))
    (finding,) = report["findings"]
    assert (exit_code, "needs a driver for CUDA 12 to use the GPU" in finding["message"]) == (3, True)
    assert "11.8" in finding["message"]
    exit_code, report = report_of("doctor", env=driver(11080))
    assert (exit_code, codes(report)[0]) == (1, "driver-too-old")
    assert run(f"{CONV} --target h200", env=driver(11080)).returncode == 0


def test_without_the_bindings_only_the_gpu_is_out_of_reach(driver, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['cuda.bindings'] = None")
    variables = driver(13000) | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    for command in (CONV, "check", "doctor"):
        exit_code, report = report_of(command, env=variables)
        assert (exit_code, "needs the package cuda-bindings" in str(report["findings"])) == (3, True)
    assert run(f"{CONV} --target h200", env=variables).returncode == 0


@pytest.mark.parametrize(
    ("system", "machine", "implementation", "has_wheel"),
    [
        ("linux", "x86_64", "CPython", True),
        ("linux", "aarch64", "CPython", True),
        ("win32", "AMD64", "CPython", True),
        ("darwin", "arm64", "CPython", False),
        ("darwin", "x86_64", "CPython", False),
        ("linux", "ppc64le", "CPython", False),
        ("linux", "x86_64", "PyPy", False),
    ],
)
def test_the_bindings_are_required_only_where_they_have_a_wheel(system, machine, implementation, has_wheel):
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    (wanted,) = (each for each in map(Requirement, project["dependencies"]) if each.name == "cuda-bindings")
    platform = {"sys_platform": system, "platform_machine": machine, "platform_python_implementation": implementation}
    assert wanted.marker.evaluate(platform) == has_wheel


def only_nvrtc(monkeypatch, *libraries):
    monkeypatch.setattr(compiler, "nvrtc_libraries", lambda near: list(map(str, libraries)))


def test_an_nvrtc_of_a_later_major_version_is_not_used(source, monkeypatch):
    only_nvrtc(monkeypatch, compiler.nvrtc_libraries([])[0])
    with pytest.raises(compiler.CompileError, match="and the driver for CUDA 11"):
        compiler.kernel_image(source, 86, 11080)


@pytest.mark.parametrize(("name", "reason"), [("libnvrtc.so.11.2", "it is for CUDA 11"), ("libnvrtc.so.12", "take /")])
def test_the_bindings_do_not_compile_with_an_nvrtc_of_their_own_choice(source, bindings, monkeypatch, name, reason):
    """This file is not known to the loader as an NVRTC, so the bindings would go on to find the installed wheel."""
    for variable, value in bindings[1].items():
        monkeypatch.setenv(variable, value)
    only_nvrtc(monkeypatch, write_files(source.parent / "lib", {name: library()}) / name)
    with pytest.raises(compiler.CompileError, match=reason):
        compiler.kernel_image(source, 90, 13000)


def test_the_diagnosed_nvrtc_comes_first_and_a_broken_one_is_passed_over(source, tmp_path):
    broken = write_files(tmp_path / "nvidia/cuda_nvrtc/lib", {"libnvrtc.so.12": b""}) / "libnvrtc.so.12"
    near = [str(tmp_path / "nvidia/cudnn/lib/libcudnn.so.8")]
    assert compiler.nvrtc_libraries(near)[0] == str(broken)
    assert compiler.kernel_image(source, 90, 13000, near).startswith(b"\x7fELF")


def test_what_a_site_hook_prints_is_no_part_of_the_image(source, monkeypatch):
    (source.parent / "sitecustomize.py").write_text("print('hello', end='')")
    monkeypatch.setenv("PYTHONPATH", str(source.parent))
    assert compiler.kernel_image(source, 90, 13000).startswith(b"\x7fELF")


def test_a_source_that_does_not_compile(source):
    source.write_text("nonsense")
    with pytest.raises(compiler.CompileError, match=r"could not compile the kernels: kernel\.cu"):
        compiler.kernel_image(source, 90, 13000)


def test_no_nvrtc_at_all(source, monkeypatch):
    only_nvrtc(monkeypatch, "libnvrtc.so.1")
    with pytest.raises(compiler.CompileError, match="NVRTC was not found"):
        compiler.kernel_image(source, 90, 13000)


def test_ptx_is_only_for_a_driver_that_can_read_it():
    assert nvrtc.architecture_for(120, 13000, 12040, [75, 90]) == "compute_90"
    for sm, driver_version in ((100, 12000), (61, 13000)):
        with pytest.raises(nvrtc.UnsuitableError):
            nvrtc.architecture_for(sm, driver_version, 12040, [75, 90])
