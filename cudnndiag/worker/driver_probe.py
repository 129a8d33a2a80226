"""Tells a missing driver from a damaged one, which the CUDA bindings report alike. It does not need them."""

import ctypes

from cudnndiag.worker.boot import DRIVER_LIBRARY

# The toolkit's stub library names no status, not even its own.
_STUB_STATUSES = {34: "CUDA_ERROR_STUB_LIBRARY"}


class NoDriverError(Exception):
    """This machine has no NVIDIA driver, which is no fault."""


class UnusableDriverError(Exception):
    def __init__(self, message: str, status: str | None = None) -> None:
        super().__init__(message)
        self.status = status


def probe_driver() -> int:
    """Loads and initialises the driver, and gives its CUDA version. The bindings then take this same library."""
    try:
        driver = ctypes.CDLL(DRIVER_LIBRARY)
    except OSError as error:
        if is_absent(DRIVER_LIBRARY, error):
            raise NoDriverError from None
        raise UnusableDriverError(str(error)) from None
    version = ctypes.c_int()
    _call(driver, "cuInit", 0)
    _call(driver, "cuDriverGetVersion", ctypes.byref(version))
    return version.value


def is_absent(library: str, error: OSError) -> bool:
    """Whether the loader found no such file, as opposed to one that it could not load."""
    return isinstance(error, FileNotFoundError) or str(error).startswith(f"{library}: cannot open")


def _call(driver: ctypes.CDLL, name: str, *arguments: object) -> None:
    if not hasattr(driver, name):
        raise UnusableDriverError(f"{DRIVER_LIBRARY} has no function {name}")
    if number := getattr(driver, name)(*arguments):
        status = _status_name(driver, number)
        raise UnusableDriverError(status, status)


def _status_name(driver: ctypes.CDLL, number: int) -> str:
    name = ctypes.c_char_p()
    if hasattr(driver, "cuGetErrorName"):
        driver.cuGetErrorName(number, ctypes.byref(name))
    if name.value and name.value.startswith(b"CUDA_ERROR_"):
        return name.value.decode(errors="replace")
    return _STUB_STATUSES.get(number, f"CUDA error {number}")
