"""A convolution through the legacy API, and the bias calls."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from ctypes import byref, c_double, c_float, c_int, c_size_t, c_void_p
from functools import partial

from cudnndiag.core.cudnn.engine_names import ALGORITHMS
from cudnndiag.core.dtypes import DTYPES, encoded, scale_type_for
from cudnndiag.core.tensor import Tensor
from cudnndiag.ops.conv.conv import OPERANDS, RESULTS, Conv
from cudnndiag.ops.conv.names import LEGACY_CALLS, MATH_TYPES, MODES, algorithm_notes
from cudnndiag.worker.constants import ACTIVATIONS, FORMATS, MATHS, SETTINGS, Type
from cudnndiag.worker.library import Cudnn, RefusalError
from cudnndiag.worker.plan import Offer, Plan, Pointers

_PRECOMP_GEMM = ALGORITHMS["fwd"].index("IMPLICIT_PRECOMP_GEMM")


class Performance(ctypes.Structure):
    _fields_ = (
        ("algo", c_int),
        ("status", c_int),
        ("time", c_float),
        ("memory", c_size_t),
        ("determinism", c_int),
        ("math_type", c_int),
        ("reserved", c_int * 3),
    )


def _ints(numbers: Sequence[int]) -> ctypes.Array[c_int]:
    if max(map(abs, numbers)) >= 2**31:
        raise RefusalError(None, None, f"{max(numbers):,} does not fit the legacy API's 32-bit arguments")
    return (c_int * len(numbers))(*numbers)


def _scale(conv: Conv, value: float) -> ctypes.Array[ctypes.c_char]:
    """Zeros follow the value, so that cuDNN reads the same thing every time, also when it reads a wider type."""
    dtype = conv.scale_type or scale_type_for(conv.tensor(RESULTS[conv.pass_]).dtype)
    held = max(min(value, DTYPES[dtype].highest), DTYPES[dtype].lowest)
    return ctypes.create_string_buffer(encoded(held, dtype), 16)


class _Descriptors:
    def __init__(self, cudnn: Cudnn, conv: Conv, cleanup: ExitStack) -> None:
        self._cudnn, self._conv, self._cleanup = cudnn, conv, cleanup

    def _create(self, kind: str) -> c_void_p:
        descriptor = c_void_p()
        self._cudnn.call(f"cudnnCreate{kind}Descriptor", byref(descriptor))
        self._cleanup.callback(self._cudnn.status_of, f"cudnnDestroy{kind}Descriptor", descriptor)
        return descriptor

    def _tensor(self, tensor: Tensor) -> c_void_p:
        descriptor = self._create("Tensor")
        self._cudnn.call(
            "cudnnSetTensorNdDescriptor",
            descriptor,
            DTYPES[tensor.dtype].number,
            len(tensor.shape),
            _ints(tensor.shape),
            _ints(tensor.strides),
        )
        return descriptor


class BiasCalls(_Descriptors):
    def __init__(self, cudnn: Cudnn, conv: Conv, cleanup: ExitStack) -> None:
        super().__init__(cudnn, conv, cleanup)
        self._output = self._tensor(conv.tensor(conv.layer_output))
        self._bias = self._tensor(conv.bias_tensor)

    def add(self, bias: int, output: int) -> None:
        one = _scale(self._conv, 1)
        self._cudnn.call(
            "cudnnAddTensor", self._cudnn.handle, one, self._bias, c_void_p(bias), one, self._output, c_void_p(output)
        )

    def gradient(self, output_gradient: int, bias_gradient: int) -> None:
        self._cudnn.call(
            "cudnnConvolutionBackwardBias",
            self._cudnn.handle,
            _scale(self._conv, self._conv.alpha),
            self._output,
            c_void_p(output_gradient),
            _scale(self._conv, self._conv.beta),
            self._bias,
            c_void_p(bias_gradient),
        )


class LegacyPlanner(_Descriptors):
    needs_gpu = True

    def __init__(self, cudnn: Cudnn, conv: Conv, cleanup: ExitStack) -> None:
        super().__init__(cudnn, conv, cleanup)
        if conv.pad != conv.post_pad:
            raise RefusalError(None, None, "the legacy API takes one pad for both ends of an axis")
        self._of = {"x": self._tensor(conv.tensor("x")), "w": self._filter()}
        self._convolution = self._convolution_descriptor()
        self._of["y"] = self._tensor(conv.tensor("y"))
        if conv.activation:
            self._of["bias"] = self._tensor(conv.bias_tensor)
            self._activation = self._create("Activation")
            mode = ACTIVATIONS[conv.activation.upper()]
            nan = SETTINGS[Type.NAN_PROPOGATION]["PROPAGATE_NAN"]
            cudnn.call("cudnnSetActivationDescriptor", self._activation, mode, nan, c_double(0))
        first, second = OPERANDS[conv.pass_]
        self._problem = (self._of[first], self._of[second], self._convolution, self._of[RESULTS[conv.pass_]])

    def _filter(self) -> c_void_p:
        conv, descriptor = self._conv, self._create("Filter")
        layout = FORMATS[conv.w_layout.upper()]
        self._cudnn.call(
            "cudnnSetFilterNdDescriptor", descriptor, DTYPES[conv.w_dtype].number, layout, len(conv.w), _ints(conv.w)
        )
        return descriptor

    def _convolution_descriptor(self) -> c_void_p:
        conv, descriptor = self._conv, self._create("Convolution")
        self._cudnn.call(
            "cudnnSetConvolutionNdDescriptor",
            descriptor,
            len(conv.pad),
            _ints(conv.pad),
            _ints(conv.stride),
            _ints(conv.dilation),
            SETTINGS[Type.CONVOLUTION_MODE][MODES[conv.mode]],
            DTYPES[conv.compute].number,
        )
        self._cudnn.call("cudnnSetConvolutionGroupCount", descriptor, conv.groups)
        self._cudnn.call("cudnnSetConvolutionMathType", descriptor, MATHS[MATH_TYPES[conv.math]])
        return descriptor

    def offers(self, every: bool) -> Iterator[Offer]:
        conv = self._conv
        if conv.algo is not None:
            numbers = [conv.algo]
        elif conv.activation == "identity" and not every:
            numbers = [_PRECOMP_GEMM]  # the only algorithm that takes it
        else:
            # The unranked ones follow, since only asking for one makes cuDNN say why it refuses.
            numbers = list(dict.fromkeys([*self._ranked(), *range(len(ALGORITHMS[conv.pass_]))]))
        for number in numbers:
            yield Offer(number, (), algorithm_notes(conv.pass_, number), partial(self._build, number))

    def _ranked(self) -> list[int]:
        results, count = (Performance * 16)(), c_int()
        call = f"cudnnGet{LEGACY_CALLS[self._conv.pass_]}Algorithm_v7"
        with suppress(RefusalError):
            self._cudnn.call(call, self._cudnn.handle, *self._problem, len(results), byref(count), results)
        return [result.algo for result in results[: count.value] if result.status == 0]

    def _build(self, algo: int) -> Plan:
        needed = c_size_t()
        call = f"cudnnGet{LEGACY_CALLS[self._conv.pass_]}WorkspaceSize"
        self._cudnn.call(call, self._cudnn.handle, *self._problem, algo, byref(needed))
        return Plan(needed.value, partial(self.execute, algo))

    def execute(self, algo: int, pointers: Pointers, workspace: int, workspace_size: int) -> None:
        conv = self._conv

        def tensor(name: str, described_by: str | None = None) -> tuple[c_void_p, c_void_p]:
            return self._of[described_by or name], c_void_p(pointers[name])

        first, second = OPERANDS[conv.pass_]
        leading = (
            self._cudnn.handle,
            _scale(conv, conv.alpha),
            *tensor(first),
            *tensor(second),
            self._convolution,
            algo,
            c_void_p(workspace),
            c_size_t(workspace_size),
            _scale(conv, conv.beta),
        )
        if conv.activation:
            fused = (*tensor("z", "y"), *tensor("bias"), self._activation, *tensor("y"))
            self._cudnn.call("cudnnConvolutionBiasActivationForward", *leading, *fused)
        else:
            self._cudnn.call(f"cudnn{LEGACY_CALLS[conv.pass_]}", *leading, *tensor(RESULTS[conv.pass_]))
