"""Loads cuDNN, and calls it with one status check."""

import ctypes
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from cudnndiag.core.cudnn.status import status_name


class RefusalError(Exception):
    """A call that did not succeed. Without a status, it is a call that could not be made."""

    def __init__(self, call: str | None, status: str | None, reason: str | None = None) -> None:
        super().__init__(": ".join(part for part in (call, status, reason) if part))
        self.call, self.status, self.reason = call, status, reason


class Cudnn:
    def __init__(self, path: str, preload: Sequence[str] = (), companions: Sequence[str] = ()) -> None:
        """`preload` pins sub-libraries. `companions` are files that the loader would not find by name as it should."""
        if sys.platform == "win32":
            # cuDNN opens its parts with LoadLibrary, which reads PATH and ignores add_dll_directory.
            folders = dict.fromkeys(str(Path(file).parent) for file in (path, *companions))
            os.environ["PATH"] = os.pathsep.join([*folders, os.environ.get("PATH", "")])
        # One that does not load is left for cuDNN to miss, as it would in the user's program.
        for file in (*companions, *preload):
            with suppress(OSError):
                open_library(file)
        self._library = open_library(path)
        self.handle: ctypes.c_void_p | None = None
        self.version = self.number("cudnnGetVersion")

    def number(self, name: str) -> int:
        function = getattr(self._library, name)
        function.restype = ctypes.c_size_t
        return int(function())

    def status_of(self, name: str, *arguments: object) -> int:
        return int(getattr(self._library, name)(*arguments))

    def call(self, name: str, *arguments: object) -> None:
        status = self.status_of(name, *arguments)
        if status:
            raise RefusalError(name, status_name(status), self.last_error())

    @property
    def has_last_error(self) -> bool:
        return self.version >= 90000

    def last_error(self) -> str | None:
        """What cuDNN has complained of since the last read, which clears it."""
        if not self.has_last_error:
            return None
        text = ctypes.create_string_buffer(1 << 15)
        self._library.cudnnGetLastErrorString(text, ctypes.c_size_t(len(text)))
        return text.value.decode(errors="replace").strip() or None

    @contextmanager
    def unlogged(self) -> Iterator[None]:
        """Without info and warning records, which cost time and, over many convolutions, gigabytes."""
        mask, data, callback = ctypes.c_uint(), ctypes.c_void_p(), ctypes.c_void_p()
        self.status_of("cudnnGetCallback", ctypes.byref(mask), ctypes.byref(data), ctypes.byref(callback))
        self.status_of("cudnnSetCallback", 0, data, callback)
        try:
            yield
        finally:
            self.status_of("cudnnSetCallback", mask, data, callback)

    def create_handle(self) -> None:
        handle = ctypes.c_void_p()
        self.call("cudnnCreate", ctypes.byref(handle))
        self.handle = handle


def open_library(path: str) -> ctypes.CDLL:
    # winmode=0 gives Windows its usual search, PATH included.
    return ctypes.CDLL(path, winmode=0)
