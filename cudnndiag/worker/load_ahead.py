"""Makes cuDNN load its engines and cuBLASLt while the driver is still busy with the context.

In a damaged installation the order of the first calls decides what runs, and cuDNN complains only once. So unless all
loads well the process ends, as it does at a crash, and the parent starts another that loads nothing ahead.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress

from cudnndiag.install.mapped import ENGINE_PARTS, engine_parts_in, mapped_libraries
from cudnndiag.worker.backend import Backend
from cudnndiag.worker.constants import Kind, Pointwise
from cudnndiag.worker.engines import pointwise_function
from cudnndiag.worker.library import Cudnn, RefusalError


def load_ahead(open_cudnn: Callable[[], Cudnn]) -> None:
    with suppress(OSError, AttributeError, RefusalError):
        cudnn = open_cudnn()
        if not cudnn.has_last_error or not mapped_libraries():  # it could not be told whether all went well
            return
        with cudnn.unlogged(), ExitStack() as cleanup:
            backend = Backend(cudnn, cleanup)
            # The first descriptor to be finalized loads the engines, and the first heuristics after that cuBLASLt.
            pointwise_function(backend, Pointwise.ADD, "f32")
            backend.create(Kind.ENGINEHEUR_DESCRIPTOR)
        if not cudnn.last_error() and engine_parts_in(mapped_libraries()) == ENGINE_PARTS:
            return
    os._exit(1)
