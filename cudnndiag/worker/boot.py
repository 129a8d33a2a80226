"""Starts the worker. The driver takes a quarter of a second to make a context, and the imports can pass meanwhile."""

import ctypes
import sys
import threading
from contextlib import suppress
from typing import NoReturn

DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


def _make_context(index: int) -> None:
    """Whatever fails here fails again in `Gpu`, which reports it."""
    with suppress(OSError, AttributeError):
        driver, device = ctypes.CDLL(DRIVER_LIBRARY), ctypes.c_int()
        if driver.cuInit(0) == 0 and driver.cuDeviceGet(ctypes.byref(device), index) == 0:
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), device)


def main() -> NoReturn:
    for index in sys.argv[2:]:  # the device, unless it is only described
        threading.Thread(target=_make_context, args=(int(index),), daemon=True).start()
    from cudnndiag.worker import serve

    serve.main()
