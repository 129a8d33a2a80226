"""cuBLASLt takes a seventh of a second over its first question, which cuDNN asks when it ranks algorithms.

Asked here, in a thread, that passes while cuDNN sets up its own engines. It runs no kernel, and cuDNN logs none of it.
"""

import ctypes
import threading
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from ctypes import byref, c_int, c_int64, c_void_p

_F32, _COMPUTE_F32 = 0, 68
_SIDE = c_int64(256)
_RESULT_BYTES = 256  # more than a cublasLtMatmulHeuristicResult_t


def _ask(path: str) -> None:
    # The answer is not wanted, and cuDNN meets any failure again and reports it.
    with suppress(OSError, AttributeError), ExitStack() as cleanup:
        blas = ctypes.CDLL(path)

        def made(kind: str, *arguments: object) -> c_void_p:
            pointer = c_void_p()
            if getattr(blas, f"cublasLt{kind}Create")(byref(pointer), *arguments):
                raise OSError
            cleanup.callback(getattr(blas, f"cublasLt{kind}Destroy"), pointer)
            return pointer

        handle, product, wishes = made(""), made("MatmulDesc", _COMPUTE_F32, _F32), made("MatmulPreference")
        matrices = [made("MatrixLayout", _F32, _SIDE, _SIDE, _SIDE)] * 4
        result = ctypes.create_string_buffer(_RESULT_BYTES)
        blas.cublasLtMatmulAlgoGetHeuristic(handle, product, *matrices, wishes, 1, result, byref(c_int()))


def wake_blas(loaded: Iterable[str]) -> None:
    """Only the copy that cuDNN has loaded itself."""
    if path := next((file for file in loaded if "/libcublasLt." in file), None):
        threading.Thread(target=_ask, args=(path,), daemon=True).start()
