"""The script that every child runs: `python -S boot.py MODULE ARGUMENT...` calls `main` of that module of `worker`.

`serve` may be given a device. The driver takes a quarter of a second to make its context, so that begins first, and
all else passes meanwhile: `site`, whose .pth files can take a twentieth of a second, and the import of the bindings.
"""

import _thread
import ctypes
import os
import sys

DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


def _begin_context(index: int) -> bool:
    """Whether there is a driver to make it. Whatever fails here fails again in `startup`, which reports it."""
    try:
        driver = ctypes.CDLL(DRIVER_LIBRARY)
        initialise, get_device, retain = driver.cuInit, driver.cuDeviceGet, driver.cuDevicePrimaryCtxRetain
    except (OSError, AttributeError):
        return False

    def make_context() -> None:
        device = ctypes.c_int()
        if initialise(0) == 0 and get_device(ctypes.byref(device), index) == 0:
            retain(ctypes.byref(ctypes.c_void_p()), device)

    _thread.start_new_thread(make_context, ())
    return True


def _import_package() -> None:
    """The one that this script is part of, whatever else is installed."""
    import site

    own_folder = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry and os.path.realpath(entry) != own_folder]
    site.main()
    home = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    sys.path.insert(0, home)
    __import__("cudnndiag")
    # Last on the path it can shadow nothing, and still leads to dependencies that were installed beside the package.
    sys.path.append(sys.path.pop(0))


def _main(module: str, *arguments: str) -> None:
    has_driver = False
    if module == "serve" and arguments:
        has_driver = _begin_context(int(arguments[0]))
    _import_package()
    from contextlib import suppress
    from importlib import import_module

    # With this set, the bindings would launch and time on another stream than cuDNN's.
    os.environ.pop("CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM", None)
    if has_driver:
        with suppress(ImportError):  # some platforms have no bindings, which `startup` reports
            import_module("cudnndiag.worker.gpu")
    import_module(f"cudnndiag.worker.{module}").main()


if __name__ == "__main__":
    _main(*sys.argv[1:])
