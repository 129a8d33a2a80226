"""Turns cuDNN's full log off and on while the program runs. Warnings and errors are always logged."""

from __future__ import annotations

import ctypes
import os
import re

_INFO = 1 << 3
_DISPATCHER = re.compile(r"/\S*/libcudnn\.so[.\d]*$", re.MULTILINE)


class LogLevel:
    def __init__(self) -> None:
        self._library: ctypes.CDLL | None = None
        self._lowered = False

    def lower(self) -> bool:
        """Says whether it could. A cuDNN that is linked into PyTorch itself cannot be reached."""
        self._library = self._library or _loaded_cudnn()
        self._lowered = self._lowered or self._set_info(False)
        return self._lowered

    def restore(self) -> None:
        if self._lowered:
            self._lowered = not self._set_info(True)

    def _set_info(self, wanted: bool) -> bool:
        mask, data, callback = ctypes.c_uint(), ctypes.c_void_p(), ctypes.c_void_p()
        if self._library is None or self._library.cudnnGetCallback(*map(ctypes.byref, (mask, data, callback))):
            return False
        new_mask = mask.value | _INFO if wanted else mask.value & ~_INFO
        return not self._library.cudnnSetCallback(new_mask, data, callback)


def _loaded_cudnn() -> ctypes.CDLL | None:
    try:
        with open("/proc/self/maps", errors="replace") as mappings:
            found = _DISPATCHER.search(mappings.read())
        return ctypes.CDLL(found[0], mode=os.RTLD_NOLOAD) if found else None
    except OSError:
        return None
