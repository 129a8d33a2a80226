import functools
import os
import shutil

import pytest
from hypothesis import settings

from cudnndiag.core.settings import Settings
from cudnndiag.install import locate
from cudnndiag.live.session import Session
from tests.support import has_driver, recording
from tests.support.host_device import HostDevice
from tests.support.releases import failing_index, release_index, tiny  # noqa: F401, they are fixtures

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_driver():
        if os.environ.get("CUDNNDIAG_REQUIRE_GPU") == "1":
            pytest.fail("CUDNNDIAG_REQUIRE_GPU=1, but there is no NVIDIA driver")
        pytest.skip("needs a GPU")


def _forbid_skip(report, of_models):
    if (
        of_models
        and report.skipped
        and not hasattr(report, "wasxfail")
        and os.getenv("CUDNNDIAG_REQUIRE_MODELS") == "1"
    ):
        report.outcome, report.longrepr = "failed", f"CUDNNDIAG_REQUIRE_MODELS=1, but: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _forbid_skip((yield), item.get_closest_marker("models") and not item.get_closest_marker("gpu"))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    """A module that `importorskip` ends has no markers yet."""
    report = yield
    return _forbid_skip(report, any(f"'{name}" in str(report.longrepr) for name in ("torch", "onnx", "jax")))


@pytest.fixture(scope="session")
def h200():
    """The real cuDNN, asked about a described H200."""
    with Session(Settings(target="h200")) as session:
        assert session.environment.cudnn_version, "the tests need cuDNN: pip install '.[test]'"
        yield session


@pytest.fixture(scope="session")
def gpu():
    with Session(Settings()) as session:
        assert session.on_gpu
        assert not session.failure
        yield session


@pytest.fixture(scope="session")
def older_cudnn():
    """The folder of cuDNN 9.14.0, beside a default 9.19.0. The tests of known faults need both."""
    for copy in locate.copies(locate.interpreter(None)):
        if copy.library.resolve().name.endswith(".9.14.0"):
            return str(copy.folder)
    return os.environ.get("CUDNNDIAG_OLDER_CUDNN") or pytest.skip("needs cuDNN 9.14.0: set CUDNNDIAG_OLDER_CUDNN")


@pytest.fixture(params=["recorded", pytest.param("live", marks=pytest.mark.gpu)])
def machine(request, monkeypatch):
    """A GPU, or its recorded answers. Gives a function for the settings of the older cuDNN."""
    if request.param == "recorded":
        monkeypatch.setattr("cudnndiag.live.launch.Worker", recording.ReplayingWorker)
        return lambda: Settings(cudnn=str(locate.default_copy(locate.interpreter(None)).folder))
    if folder := os.environ.get("CUDNNDIAG_RECORD"):
        monkeypatch.setattr("cudnndiag.live.launch.Worker", recording.recorder(folder))
    return lambda: Settings(cudnn=request.getfixturevalue("older_cudnn"))


@pytest.fixture(scope="session")
def host(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    return HostDevice(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cpu":
        return request.getfixturevalue("host")
    from cudnndiag.worker.gpu import Gpu

    gpu = Gpu(0)
    gpu.open_context()
    return gpu


@pytest.fixture(params=["newest", "oldest"])
def verified(request, tmp_path, monkeypatch):
    """Runs a program under `--verify`, with the newest PyTorch and with the oldest."""
    from tests.support.programs import python_with_pytorch, verified_by

    monkeypatch.chdir(tmp_path)
    return functools.partial(verified_by, python_with_pytorch(request.param), tmp_path)
