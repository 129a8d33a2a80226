"""One graph of NVIDIA's frontend, its tensors in PyTorch, and how far its results are from the expected ones."""

import functools
import math

import cudnn
import torch

TYPES = {
    "f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}  # fmt: skip
CUDNN_TYPES = {
    torch.float16: cudnn.data_type.HALF, torch.bfloat16: cudnn.data_type.BFLOAT16, torch.float32: cudnn.data_type.FLOAT,
    torch.float8_e4m3fn: cudnn.data_type.FP8_E4M3, torch.float8_e5m2: cudnn.data_type.FP8_E5M2,
    torch.int32: cudnn.data_type.INT32, torch.int64: cudnn.data_type.INT64,
}  # fmt: skip
FLOAT = cudnn.data_type.FLOAT
DEVICE = "cuda"
_LEAST_PEAK = 0.25  # so that a result of rounding errors alone is not its own measure


def normal(shape, dtype, order=None, deviation=1.0, mean=0.0):
    """`order` lists the axes from the outermost in memory."""
    values = (torch.randn(shape, device=DEVICE) * deviation + mean).to(TYPES[dtype])
    return laid_out(values, order)


def laid_out(values, order=None):
    strides, step = [0] * values.dim(), 1
    for axis in reversed(order or range(values.dim())):
        strides[axis], step = step, step * values.shape[axis]
    return torch.empty_strided(values.shape, strides, dtype=values.dtype, device=DEVICE).copy_(values)


@functools.cache
def _handle():
    return cudnn.create_handle()


def new_graph(dtype):
    types = {"io_data_type": CUDNN_TYPES[TYPES[dtype]], "intermediate_data_type": FLOAT, "compute_data_type": FLOAT}
    return cudnn.pygraph(handle=_handle(), **types)


class Trial:
    def __init__(self, dtype):
        self.graph, self._memory, self._expected = new_graph(dtype), {}, {}

    def given(self, values, memory=None):
        """`memory` is where a ragged tensor really lies."""
        tensor = self.graph.tensor(list(values.shape), list(values.stride()), CUDNN_TYPES[values.dtype])
        self._memory[tensor] = values if memory is None else memory
        return tensor

    def scalar(self, value, rank=4, on_host=False):
        values = torch.full((1,) * rank, value, dtype=torch.float32, device="cpu" if on_host else DEVICE)
        return self.given(values).set_is_pass_by_value(on_host)

    def written(self, tensor, shape, dtype, order=None):
        memory = laid_out(torch.full(shape, math.nan, device=DEVICE).to(TYPES[dtype]), order)
        tensor.set_output(True).set_dim(list(shape)).set_stride(list(memory.stride()))
        self._memory[tensor.set_data_type(CUDNN_TYPES[memory.dtype])] = memory
        return memory

    def result(self, name, tensor, expected, dtype, order=None, unpack=lambda memory: memory):
        """NaN in `expected` marks what is not defined."""
        memory = self.written(tensor, expected.shape, dtype, order)
        self._expected[name] = (lambda: unpack(memory), expected.detach())

    def errors(self):
        """Of each result: the largest difference, over the largest expected value. Raises what the frontend does."""
        self.graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        workspace = torch.empty(max(self.graph.get_workspace_size(), 1), dtype=torch.uint8, device=DEVICE)
        self.graph.execute(self._memory, workspace, handle=_handle())
        torch.cuda.synchronize()
        return {name: _error(got().double(), expected) for name, (got, expected) in self._expected.items()}


def _error(got, expected):
    defined = expected.isfinite()
    if not defined.any():
        return 0.0
    error = ((got - expected)[defined].abs().max() / expected[defined].abs().max().clamp(min=_LEAST_PEAK)).item()
    return float(f"{error:.3g}") if math.isfinite(error) else "nan"
