"""A plain NumPy convolution, written apart from the kernels, and the means to put its result in device memory."""

import ctypes
import itertools

import numpy as np

from cudnndiag.ops.conv.conv import RESULTS
from cudnndiag.ops.conv.graphs import stored_tensors

STORAGE = {"f16": "<f2", "bf16": "<u2", "f32": "<f4", "f64": "<f8", "i8": "i1", "u8": "u1", "i32": "<i4"}


def _view(raw, tensor):
    flat = np.frombuffer(raw, STORAGE[tensor.dtype])
    return np.lib.stride_tricks.as_strided(flat, tensor.shape, [stride * flat.itemsize for stride in tensor.strides])


def _download(device, address, tensor):
    raw = (ctypes.c_char * tensor.bytes)()
    device.read(address, raw)
    return raw


def read(device, address, tensor):
    values = _view(_download(device, address, tensor), tensor)
    if tensor.dtype == "bf16":
        values = (values.astype("<u4") << 16).view("<f4")
    return values.astype(float)


def write(device, address, tensor, values, skip=None):
    """Leaves the gaps, and the element at `skip`, as they are."""
    raw = _download(device, address, tensor)
    view = _view(raw, tensor)
    kept = view[skip].copy() if skip else None
    if tensor.dtype == "bf16":
        values = values.astype("<f4").view("<u4") >> 16
    view[...] = np.rint(values) if tensor.dtype[0] in "iu" else values
    if skip:
        view[skip] = kept
    device.write(address, bytes(raw))


def convolve(conv, x, w, y):
    """The result of the conv's pass, from the other two tensors."""
    groups = conv.inferred_groups
    channels, filters = conv.w[1], conv.w[0] // groups
    pads = [(0, 0), (0, 0), *zip(conv.pad, conv.post_pad, strict=True)]
    padded = np.pad(np.zeros(conv.x) if conv.pass_ == "dgrad" else x, pads)
    result = np.zeros(conv.y if conv.pass_ == "fwd" else conv.w)
    for group, tap in itertools.product(range(groups), np.ndindex(*conv.w[2:])):
        c, k = slice(group * channels, (group + 1) * channels), slice(group * filters, (group + 1) * filters)
        starts = [size - 1 - t if conv.mode == "convolution" else t for size, t in zip(conv.w[2:], tap, strict=True)]
        axes = zip(starts, conv.dilation, conv.stride, conv.y[2:], strict=True)
        window = (slice(None), c, *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes))
        weights = (k, slice(None), *tap)
        if conv.pass_ == "fwd":
            result[:, k] += np.einsum("nc...,kc->nk...", padded[window], w[weights])
        elif conv.pass_ == "dgrad":
            padded[window] += np.einsum("nk...,kc->nc...", y[:, k], w[weights])
        else:
            summed = [0, *range(2, len(conv.x))]
            result[weights] = np.tensordot(y[:, k], padded[window], (summed, summed))
    if conv.pass_ != "dgrad":
        return result
    return padded[(..., *(slice(pad, pad + size) for pad, size in zip(conv.pad, conv.x[2:], strict=True)))]


def right_result(device, conv, pointers):
    tensors = {name: read(device, pointers[name], tensor) for name, tensor in stored_tensors(conv).items()}
    result = conv.alpha * convolve(conv, tensors["x"], tensors["w"], tensors["y"])
    if conv.beta:
        result += conv.beta * tensors["z" if conv.activation else RESULTS[conv.pass_]]
    result += tensors.get("bias", 0)
    return np.maximum(result, 0) if conv.activation == "relu" else result
