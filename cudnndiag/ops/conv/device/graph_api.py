"""A convolution through the graph API."""

from contextlib import ExitStack
from ctypes import c_void_p

from cudnndiag.core.tensor import Tensor
from cudnndiag.ops.conv.conv import Conv
from cudnndiag.ops.conv.names import GRAPH_OPERATIONS, MODES
from cudnndiag.worker.backend import Backend, Values, descriptors, int64s
from cudnndiag.worker.constants import Attr, Kind, Mode, Pointwise, Type, constant
from cudnndiag.worker.engines import EnginePlanner, data_type, pointwise_function
from cudnndiag.worker.library import Cudnn, RefusalError

_UIDS = {"x": 120, "w": 119, "y": 121, "z": 122, "bias": 98, "sum": 67, "with_z": 65, "with_bias": 66}


def graph_planner(cudnn: Cudnn, conv: Conv, cleanup: ExitStack, device: c_void_p | None = None) -> EnginePlanner:
    backend = Backend(cudnn, cleanup)
    names = ["x", "w", "y", "z", "bias"] if conv.activation else ["x", "w", "y"]
    operations = _Descriptors(backend, conv).operations
    return EnginePlanner(backend, conv, operations, {name: _UIDS[name] for name in names}, device)


class _Descriptors:
    def __init__(self, backend: Backend, conv: Conv) -> None:
        self._backend, self._conv = backend, conv
        self._scale_type = Type.DOUBLE if conv.compute == "f64" else Type.FLOAT
        x, w, y = (self._tensor(name, tensor) for name, tensor in conv.tensors.items())
        self.operations = self._fused(x, w, y) if conv.activation else [self._convolve(x, w, y, conv.alpha, conv.beta)]

    def _tensor(self, name: str, tensor: Tensor, virtual: bool = False) -> c_void_p:
        if max(map(abs, tensor.strides + tensor.shape)) >= 2**63:
            raise RefusalError(None, None, f"the strides of {name} do not fit in 64 bits")
        attributes = {
            Attr.TENSOR_DATA_TYPE: data_type(tensor.dtype),
            Attr.TENSOR_DIMENSIONS: int64s(*tensor.shape),
            Attr.TENSOR_STRIDES: int64s(*tensor.strides),
            Attr.TENSOR_UNIQUE_ID: int64s(_UIDS[name]),
            Attr.TENSOR_BYTE_ALIGNMENT: int64s(self._conv.declared_alignment(name)),
        }
        if virtual:
            attributes[Attr.TENSOR_IS_VIRTUAL] = (Type.BOOLEAN, [True])
        return self._backend.make(Kind.TENSOR_DESCRIPTOR, attributes)

    def _convolve(self, x: c_void_p, w: c_void_p, y: c_void_p, alpha: float, beta: float) -> c_void_p:
        conv = self._conv
        convolution = self._backend.make(
            Kind.CONVOLUTION_DESCRIPTOR,
            {
                Attr.CONVOLUTION_COMP_TYPE: data_type(conv.compute),
                Attr.CONVOLUTION_CONV_MODE: (Type.CONVOLUTION_MODE, [constant(Mode, MODES[conv.mode])]),
                Attr.CONVOLUTION_SPATIAL_DIMS: int64s(len(conv.pad)),
                Attr.CONVOLUTION_PRE_PADDINGS: int64s(*conv.pad),
                Attr.CONVOLUTION_POST_PADDINGS: int64s(*conv.post_pad),
                Attr.CONVOLUTION_DILATIONS: int64s(*conv.dilation),
                Attr.CONVOLUTION_FILTER_STRIDES: int64s(*conv.stride),
            },
        )
        kind, prefix, names = GRAPH_OPERATIONS[conv.pass_]
        attributes = dict(zip((*names, "CONV_DESC"), map(descriptors, (x, w, y, convolution)), strict=True))
        attributes |= {"ALPHA": (self._scale_type, [alpha]), "BETA": (self._scale_type, [beta])}
        return self._backend.make(Kind[kind], {Attr[f"{prefix}_{name}"]: values for name, values in attributes.items()})

    def _fused(self, x: c_void_p, w: c_void_p, y: c_void_p) -> list[c_void_p]:
        """activation(alpha * conv + beta * z + bias), the graph that PyTorch and XLA build."""
        conv = self._conv
        precision = conv.pointwise_precision
        between = conv.tensor("y")._replace(dtype=precision)

        def pointwise(mode: Pointwise, source: c_void_p, result: c_void_p, more: dict[Attr, Values]) -> c_void_p:
            function = pointwise_function(self._backend, mode, precision)
            attributes = {
                Attr.OPERATION_POINTWISE_PW_DESCRIPTOR: descriptors(function),
                Attr.OPERATION_POINTWISE_XDESC: descriptors(source),
                Attr.OPERATION_POINTWISE_YDESC: descriptors(result),
            }
            return self._backend.make(Kind.OPERATION_POINTWISE_DESCRIPTOR, attributes | more)

        total, with_z = (self._tensor(name, between, virtual=True) for name in ("sum", "with_z"))
        with_bias = self._tensor("with_bias", between, virtual=True) if conv.activation == "relu" else y
        add_z = {
            Attr.OPERATION_POINTWISE_BDESC: descriptors(self._tensor("z", conv.tensor("y"))),
            Attr.OPERATION_POINTWISE_ALPHA1: (self._scale_type, [conv.alpha]),
            Attr.OPERATION_POINTWISE_ALPHA2: (self._scale_type, [conv.beta]),
        }
        add_bias = {Attr.OPERATION_POINTWISE_BDESC: descriptors(self._tensor("bias", conv.bias_tensor))}
        operations = [
            self._convolve(x, w, total, 1, 0),
            pointwise(Pointwise.ADD, total, with_z, add_z),
            pointwise(Pointwise.ADD, with_z, with_bias, add_bias),
        ]
        if conv.activation == "relu":
            operations.append(pointwise(Pointwise.RELU_FWD, with_bias, y, {}))
        return operations
