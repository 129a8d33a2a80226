"""The script that a child runs: `python -S boot.py MODULE [DEVICE]`.

The driver takes a quarter of a second to make a context, so that begins first, and all else passes meanwhile. Even
`site` waits, since the .pth files of a large environment take a twentieth of a second.
"""

import _thread
import ctypes
import os
import sys

DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


def _make_context(index: int) -> None:
    try:
        driver, device = ctypes.CDLL(DRIVER_LIBRARY), ctypes.c_int()
        if driver.cuInit(0) == 0 and driver.cuDeviceGet(ctypes.byref(device), index) == 0:
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), device)
    except (OSError, AttributeError):
        pass  # it fails again in `Gpu`, which reports it


def _main(module: str, device: str | None = None) -> None:
    if device is not None:
        _thread.start_new_thread(_make_context, (int(device),))
    import site
    from importlib import import_module

    site.main()
    # The package's folder is on the path just long enough to import it, so that it cannot shadow anything.
    sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
    import_module("cudnndiag")
    del sys.path[0]
    import_module(f"cudnndiag.worker.{module}").main()


if __name__ == "__main__":
    _main(*sys.argv[1:])
