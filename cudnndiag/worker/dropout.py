"""Has cuDNN write the mask of an attention's dropout, which a reference cannot draw by itself."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress

from cudnndiag.core.dtypes import NAN_BYTE
from cudnndiag.core.words import size
from cudnndiag.graph.graph import GraphWithRoles
from cudnndiag.graph.storage import MOST_MASK_BYTES
from cudnndiag.worker.backend import Backend
from cudnndiag.worker.device import Device, OutOfMemoryError
from cudnndiag.worker.engines import EnginePlanner
from cudnndiag.worker.library import Cudnn, RefusalError
from cudnndiag.worker.verify.bench import Buffer, TensorMemory


def written_mask(
    cudnn: Cudnn,
    gpu: Device,
    cleanup: ExitStack,
    graph: GraphWithRoles,
    numbers: Mapping[str, Iterable[int]],
    shared: Mapping[str, Buffer] | None = None,
) -> Buffer | str:
    """Runs a forward pass whose mask has the role "kept", on zeros or on `shared` buffers. Else says why it cannot."""
    if (needed := graph.arguments["kept"].bytes) > MOST_MASK_BYTES:
        return f"it would take {size(needed)}; the same attention without dropout can be verified"
    try:
        mask = Buffer(gpu, cleanup, needed)
        mask.spoil()
        with cudnn.unlogged(), ExitStack() as own:
            memory = TensorMemory(gpu, own, graph.arguments, NAN_BYTE, {**(shared or {}), "kept": mask})
            for role in memory.buffers.keys() - {*(shared or ()), "kept"}:
                memory.buffers[role].clear()
                if role in numbers:
                    memory.write(role, numbers[role])
            for offer in EnginePlanner(Backend(cudnn, own), graph).offers(every=False):
                with suppress(RefusalError):
                    plan = offer.build()
                    workspace = Buffer(gpu, own, plan.workspace)
                    plan.execute(memory.pointers, workspace.address, workspace.size)
                    gpu.synchronize()
                    return mask
    except OutOfMemoryError:
        return f"its {size(needed)} do not fit on the GPU"
    except RefusalError:
        pass
    return "cuDNN has no engine that writes it"
