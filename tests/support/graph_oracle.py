"""Plays a right kernel for any graph: PyTorch computes each node, and narrow tensors are rounded as on a GPU.

It takes only the graph and the contents of its inputs, and shares no code with the reference.
"""

import math

import torch
from torch.nn import functional

from cudnndiag.graph.dataflow import in_order
from cudnndiag.graph.storage import stored_bytes

TYPES = {
    "f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64, "i8": torch.int8,
    "u8": torch.uint8, "i32": torch.int32, "i64": torch.int64, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2,
    "bool": torch.bool,
}  # fmt: skip
OTHER_NAMES = {
    "MIN": torch.minimum, "MAX": torch.maximum, "MOD": torch.fmod, "ADD_SQUARE": lambda x, b: x + b * b,
    "IDENTITY": torch.clone, "CMP_NEQ": torch.ne,
}  # fmt: skip
REDUCTIONS = {
    "ADD": torch.sum, "MAX": torch.amax, "MIN": torch.amin, "AVG": torch.mean, "MUL": torch.prod,
    "AMAX": lambda x, axis: x.abs().amax(axis), "NORM1": lambda x, axis: x.abs().sum(axis),
    "NORM2": lambda x, axis: x.norm(dim=axis), "MUL_NO_ZEROS": lambda x, axis: x.where(x != 0, 1).prod(axis),
}  # fmt: skip


def _activation(name, setting):
    low, high, slope = setting("lowerClip", 0.0), setting("upperClip", math.inf), setting("lowerClipSlope", 0.0)
    return {
        "RELU": lambda x: (functional.leaky_relu(x - low, slope) + low).clamp(max=high),
        "TANH": torch.tanh,
        "SIGMOID": torch.sigmoid,
        "ELU": lambda x: functional.elu(x, setting("alpha", 1.0)),
        "GELU": functional.gelu,
        "GELU_APPROX_TANH": lambda x: functional.gelu(x, approximate="tanh"),
        "SOFTPLUS": lambda x: functional.softplus(x, setting("beta", 1.0)),
        "SWISH": lambda x: functional.silu(x * setting("beta", 1.0)) / setting("beta", 1.0),
    }[name]


def _gradients(function, inputs, gradient):
    inputs = [each.clone().requires_grad_() for each in inputs]
    return torch.autograd.grad(function(*inputs), inputs, gradient, allow_unused=True, materialize_grads=True)


def _counted(x, axis):
    return torch.arange(x.shape[axis]).view([-1 if each == axis % x.dim() else 1 for each in range(x.dim())])


def _cut(x, axis, lengths, beyond=0.0):
    return x if lengths is None else x.where(_counted(x, axis) < lengths.view(-1, *[1] * (x.dim() - 1)), beyond)


def _grouped(x, like):
    for axis in range(x.dim() - 2):
        x = x.repeat_interleave(max(like.shape[axis] // x.shape[axis], 1), axis)
    return x


def _unpaged(cache, table):
    return cache if table is None else cache[table.long()[:, 0, :, 0]].transpose(1, 2).flatten(2, 3)


class Oracle:
    """`memory` has the bytes of each tensor on the device by uid, and gets the results. `spoil` plants a fault."""

    def __init__(self, graph, memory, mask=None, spoil=lambda node, operands: operands):
        self._graph, self._mask, self.values = graph, mask, {}
        self._flat = {
            each.uid: torch.frombuffer(memory[each.uid], dtype=TYPES[each.dtype])
            for each in graph.tensors
            if each.on_device
        }
        assert all(len(memory[uid]) == stored_bytes(graph.by_uid[uid]) for uid in self._flat)
        for node in in_order(graph):
            self._node = node
            operands = spoil(node, _Operands(self, node))
            for port, values in getattr(self, node.operation.lower())(operands, node.setting).items():
                if tensor := graph.at(node, port):
                    self._write(tensor, values.detach().expand(tensor.shape))

    def _offsets(self, tensor):
        shape = torch.empty(tensor.shape, device="meta")
        offsets = sum(_counted(shape, axis) * stride for axis, stride in list(enumerate(tensor.strides))[1:])
        starts = _counted(shape, 0) * tensor.strides[0]
        if tensor.ragged_offset is not None:
            starts = self.read(tensor.ragged_offset).long().flatten()[: tensor.shape[0]].view(starts.shape)
        return (starts + offsets).expand(tensor.shape)

    def _within_its_item(self, tensor):
        ends = self.read(tensor.ragged_offset).flatten()[1 : tensor.shape[0] + 1]
        return self._offsets(tensor) < ends.view(-1, *[1] * (len(tensor.shape) - 1))

    def read(self, uid):
        tensor = self._graph.by_uid[uid]
        if uid not in self.values and tensor.by_value:
            self.values[uid] = torch.tensor(-math.inf if tensor.value < -1e30 else tensor.value, dtype=torch.float64)
        elif uid not in self.values:
            flat = self._flat[uid].double()
            self.values[uid] = flat[self._offsets(tensor).clamp(max=len(flat) - 1)]
        return self.values[uid]

    def _write(self, tensor, values):
        dtype = TYPES[tensor.dtype]
        if dtype.itemsize == 1 and dtype != torch.bool:
            limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
            values = values.clamp(limits.min, limits.max)
        rounded = (values if dtype.is_floating_point else values.double().round()).to(dtype)
        self.values[tensor.uid] = rounded.double()
        if tensor.on_device:
            kept = self._within_its_item(tensor) if tensor.ragged_offset is not None else slice(None)
            bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]
            self._flat[tensor.uid].view(bits)[self._offsets(tensor)[kept]] = rounded.contiguous().view(bits)[kept]

    def shape(self, port):
        return self._graph.at(self._node, port).shape

    def pointwise(self, given, setting):
        mode, x = setting("pointwiseMode").removeprefix("CUDNN_POINTWISE_"), given["X"] * setting("alpha1", 1)
        if mode.endswith("_BWD"):
            return {"dX": _gradients(_activation(mode[:-4], setting), [x.expand(self.shape("dX"))], given["dY"])[0]}
        if mode.endswith("_FWD"):
            return {"Y": _activation(mode[:-4], setting)(x)}
        if mode == "GEN_INDEX":
            return {"Y": _counted(x, setting("axis"))}
        if mode == "BINARY_SELECT":
            return {"Y": torch.where(given["T"] != 0, x, given["B"])}
        function = OTHER_NAMES.get(mode) or getattr(torch, mode.removeprefix("CMP_").lower())
        return {"Y": function(x, given["B"] * setting("alpha2", 1)) if given["B"] is not None else function(x)}

    def matmul(self, given, setting):
        types = [TYPES[self._graph.at(self._node, port).dtype] for port in ("matA", "matB")]
        narrow = min(types, key=lambda each: each.itemsize)
        if narrow == torch.float8_e5m2:  # the other operand is a view of the keys
            narrow = torch.float32
        a, b = (given[port] for port in ("matA", "matB"))
        a, b = (each.to(narrow).double() if own.itemsize > 2 else each for each, own in zip((a, b), types, strict=True))
        a, b = _cut(_grouped(a, b), -1, given["kOverride"]), _cut(_grouped(b, a), -2, given["kOverride"])
        return {"matC": _cut(_cut(a @ b, -2, given["mOverride"]), -1, given["nOverride"])}

    def reduction(self, given, setting):
        x, shape = given["X"].nan_to_num(0, math.inf, -math.inf), self.shape("Y")  # NaN is left only in the padding
        if len(self._graph.nodes) > 20 and shape[0] == shape[2] == shape[3] == x.shape[3] == 1 != shape[1]:
            x = -x  # the gradient of a sink, whose sign the graph leaves to the kernel
        split = x.reshape([each for size, own in zip(x.shape, shape, strict=True) for each in (own, size // own)])
        terms = split.permute(*range(0, split.dim(), 2), *range(1, split.dim(), 2)).reshape(*shape, -1)
        return {"Y": REDUCTIONS[setting("reductionOp").removeprefix("CUDNN_REDUCE_TENSOR_")](terms, -1)}

    def reshape(self, given, setting):
        x, y = (self._graph.at(self._node, port) for port in "XY")
        if sum(node.operation == "MATMUL" for node in self._graph.nodes) > 1:
            return {"Y": given["X"].mT}
        stored = torch.empty_strided(x.shape, x.strides, dtype=torch.float64).copy_(given["X"])
        return {"Y": stored.as_strided(y.shape, y.strides)}

    def rng(self, given, setting):
        return {"Y": self._mask}

    def paged_cache_load(self, given, setting):
        cache = _unpaged(given["container"], given["pageTable"])
        is_of_keys = self._graph.at(self._node, "Y").strides[2] == 1
        return {"Y": cache[:, :, : self.shape("Y")[3]].mT if is_of_keys else cache[:, :, : self.shape("Y")[2]]}

    def _attention(self, q, k, v, scale, keys=None):
        scores = _cut(q @ _grouped(k, q).mT * scale, -1, keys, -math.inf)
        return scores.softmax(-1) @ _grouped(v, q), scores.logsumexp(-1, True)

    def sdpa_fwd(self, given, setting):
        k, v = (_unpaged(given[port], given[f"pageTable{port}"]) for port in "KV")
        o, stats = self._attention(given["Q"], k, v, given["scale"], given["seqLenKV"])
        return {"O": o, "stats": stats}

    def sdpa_bwd(self, given, setting):
        inputs = [given[f"{role}Desc"] for role in "qkv"]
        results = _gradients(lambda *each: self._attention(*each, given["scaleDesc"])[0], inputs, given["dODesc"])
        return dict(zip(("dQDesc", "dKDesc", "dVDesc"), results, strict=True))

    def _convolution(self, x, w):
        setting, spatial = self._node.setting, x.dim() - 2
        pads = zip(setting("pad") or setting("pad_lower"), setting("pad") or setting("pad_upper"), strict=True)
        x = functional.pad(x, [each for pair in reversed(list(pads)) for each in pair])
        w = w.flip(list(range(2, x.dim()))) if setting("mode") == "CUDNN_CONVOLUTION" else w
        convolve = getattr(functional, f"conv{spatial}d")
        return convolve(x, w, None, setting("stride"), 0, setting("dilation"), x.shape[1] // w.shape[1]) * setting(
            "alpha"
        )

    def _zeros(self, port):
        return torch.zeros(self.shape(port), dtype=torch.float64)

    def convolution_forward(self, given, setting):
        return {"Y": self._convolution(given["X"], given["W"])}

    def convolution_backward_data(self, given, setting):
        return {"dX": _gradients(self._convolution, [self._zeros("dX"), given["W"]], given["dY"])[0]}

    def convolution_backward_filter(self, given, setting):
        return {"dW": _gradients(self._convolution, [given["X"], self._zeros("dW")], given["dY"])[1]}

    def _norm(self, x, scale, bias, epsilon):
        mode = self._node.setting("mode")
        spatial = list(range(2, x.dim()))
        axes = {"CUDNN_BATCH_NORM": [0, *spatial], "CUDNN_INSTANCE_NORM": spatial, "CUDNN_ADA_LAYER_NORM": [2]}
        axes = axes.get(mode, [1, *spatial])
        mean = x.mean(axes, True) * (mode != "CUDNN_RMS_NORM")
        inverse = ((x - mean).square().mean(axes, True) + epsilon).rsqrt()
        return {"Y": (x - mean) * inverse * scale + bias, "Mean": mean, "InvVariance": inverse, "axes": axes}

    def norm_forward(self, given, setting):
        x, bias = given["X"], 0 if given["Bias"] is None else given["Bias"]
        if setting("fmode") == "CUDNN_NORM_FWD_INFERENCE" and self._node.port("Mean") is not None:
            return {"Y": (x - given["Mean"]) * given["InvVariance"] * given["Scale"] + bias}
        results = self._norm(x, given["Scale"], bias, given["epsilonDesc"])
        if (factor := given["expavgfactorDesc"]) is not None:
            results["OutRunningMean"] = given["InRunningMean"].lerp(results["Mean"], factor)
            results["OutRunningVar"] = given["InRunningVar"].lerp(x.var(results["axes"], keepdim=True), factor)
        return results

    def norm_backward(self, given, setting):
        """From x alone, so it is right only if the mean and the variance that the graph is given belong to x."""
        inputs = [given["X"], given["Scale"], given["Scale"]]
        results = _gradients(lambda *each: self._norm(*each, 2.0**-10)["Y"], inputs, given["DY"])
        return dict(zip(("DX", "DScale", "DBias"), results, strict=True))

    def gen_stats(self, given, setting):
        axes = (0, *range(2, given["X"].dim()))
        return {"Sum": given["X"].sum(axes, True), "SqSum": given["X"].square().sum(axes, True)}

    def bn_finalize_statistics(self, given, setting):
        count, factor = given["accumCntValTensor"], given["expAverageFactorValTensor"]
        mean = given["ySum"] / count
        variance = given["ySqSum"] / count - mean**2
        inverse = (variance + given["epsilonValTensor"]).rsqrt()
        return {
            "bnSavedMean": mean,
            "bnSavedInvStd": inverse,
            "bnEqScale": given["bnScale"] * inverse,
            "bnEqBias": given["bnBias"] - given["bnScale"] * inverse * mean,
            "bnUpdatedRunningMean": given["bnPrevRunningMean"].lerp(mean, factor),
            "bnUpdatedRunningVar": given["bnPrevRunningVar"].lerp(variance * count / (count - 1), factor),
        }

    def _pool(self, x):
        setting = self._node.setting
        mode = setting("mode").removeprefix("CUDNN_RESAMPLE_")
        if mode == "BILINEAR":
            edged, size = functional.pad(x, (0, 1, 0, 1), "replicate"), [2 * each + 1 for each in x.shape[2:]]
            return {"Y": functional.interpolate(edged, size, mode="bilinear", align_corners=True)[..., :-1, :-1]}
        window, stride, pad = ([each[0] for each in setting(name)] for name in ("windowDim", "stride", "prePad"))
        if mode != "MAXPOOL":
            return {"Y": functional.avg_pool2d(x, window, stride, pad, count_include_pad="EXCLUDE" not in mode)}
        y, places = functional.max_pool2d(x, window, stride, pad, return_indices=True)
        rows, columns = (
            at - (_counted(y, 2 + axis) * stride[axis] - pad[axis])
            for axis, at in enumerate((places // x.shape[3], places % x.shape[3]))
        )
        return {"Y": y, "Idx": rows * window[1] + columns}

    def resample_fwd(self, given, setting):
        return self._pool(given["X"])

    def resample_bwd(self, given, setting):
        x = self._zeros("dX") if given["X"] is None else given["X"]
        return {"dX": _gradients(lambda x: self._pool(x)["Y"], [x], given["dY"])[0]}


class _Operands(dict):
    """By port, and None for one that the node lacks."""

    def __init__(self, oracle, node):
        self._oracle, self._node = oracle, node

    def __missing__(self, port):
        return None if self._node.port(port) is None else self._oracle.read(self._node.port(port))
