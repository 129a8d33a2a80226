"""A convolution through the graph API, on the real GPU or for a described one."""

from collections.abc import Iterator
from contextlib import ExitStack
from ctypes import c_void_p
from functools import partial

from cudnndiag.model.algorithms import GRAPH_OPERATIONS, MODES, knob_name, knob_number
from cudnndiag.model.conv import Conv, Knobs
from cudnndiag.model.dtypes import DTYPES
from cudnndiag.model.tensor import Tensor
from cudnndiag.worker.backend import Backend, Values, descriptors, int64s
from cudnndiag.worker.constants import Attr, Behavior, Data, Heuristics, Kind, Mode, Note, Pointwise, Type, constant
from cudnndiag.worker.library import Cudnn, RefusalError
from cudnndiag.worker.plan import Offer, Plan, Pointers

_UIDS = {"x": 120, "w": 119, "y": 121, "z": 122, "bias": 98, "sum": 67, "with_z": 65, "with_bias": 66}
_MOST_KNOBS = 12
_MOST_NOTES = 32
_UNSET = -1


def _data_type(dtype: str) -> Values:
    return Type.DATA_TYPE, [constant(Data, DTYPES[dtype].cudnn)]


def pointwise_function(backend: Backend, mode: Pointwise, precision: str) -> c_void_p:
    return backend.make(
        Kind.POINTWISE_DESCRIPTOR,
        {Attr.POINTWISE_MODE: (Type.POINTWISE_MODE, [mode]), Attr.POINTWISE_MATH_PREC: _data_type(precision)},
    )


class GraphPlanner:
    def __init__(self, cudnn: Cudnn, conv: Conv, cleanup: ExitStack, device: c_void_p | None = None) -> None:
        """`device` describes a GPU that is not there. Without it or a handle, only the descriptors are checked."""
        self._cudnn, self._conv, self._device = cudnn, conv, device
        self._backend = Backend(cudnn, cleanup)
        self._scale_type = Type.DOUBLE if conv.compute == "f64" else Type.FLOAT
        x, w, y = (self._tensor(name, tensor) for name, tensor in conv.tensors.items())
        self._operations = self._fused(x, w, y) if conv.activation else [self._convolve(x, w, y, conv.alpha, conv.beta)]

    def _tensor(self, name: str, tensor: Tensor, virtual: bool = False) -> c_void_p:
        if max(map(abs, tensor.strides + tensor.shape)) >= 2**63:
            raise RefusalError(None, None, f"the strides of {name} do not fit in 64 bits")
        attributes = {
            Attr.TENSOR_DATA_TYPE: _data_type(tensor.dtype),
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
                Attr.CONVOLUTION_COMP_TYPE: _data_type(conv.compute),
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

    def _on_device(self, by_description: Attr | None, by_handle: Attr | None) -> dict[Attr, Values]:
        if self._device is not None:
            return {by_description: descriptors(self._device)} if by_description else {}
        return {by_handle: (Type.HANDLE, [self._cudnn.handle])} if by_handle else {}

    def offers(self, every: bool) -> Iterator[Offer]:
        conv = self._conv
        graph = self._backend.make(
            Kind.OPERATIONGRAPH_DESCRIPTOR,
            {Attr.OPERATIONGRAPH_OPS: descriptors(*self._operations)}
            | self._on_device(None, Attr.OPERATIONGRAPH_HANDLE),
        )
        if not conv.knobs:
            yield from (
                offer
                for offer in self._ranked(graph, every or conv.engine is not None)
                if conv.engine in (None, offer.id)
            )
        if conv.engine is not None:
            yield self._configured(graph, conv.engine, conv.knobs)

    def _ranked(self, graph: c_void_p, all_at_once: bool) -> Iterator[Offer]:
        backend = self._backend
        for mode in (Heuristics.A, Heuristics.FALLBACK):
            heuristics = backend.make(
                Kind.ENGINEHEUR_DESCRIPTOR,
                {Attr.ENGINEHEUR_OPERATION_GRAPH: descriptors(graph), Attr.ENGINEHEUR_MODE: (Type.HEUR_MODE, [mode])}
                | self._on_device(Attr.ENGINEHEUR_DEVICEPROP, None),
            )
            for config in self._results(heuristics, all_at_once):
                (engine,) = backend.children(config, Attr.ENGINECFG_ENGINE, Kind.ENGINE_DESCRIPTOR, 1)
                (number,) = backend.values(engine, Attr.ENGINE_GLOBAL_INDEX, Type.INT64)
                yield Offer(number, self._knobs(config), self._notes(engine), partial(self._build, config))

    def _results(self, heuristics: c_void_p, all_at_once: bool) -> Iterator[c_void_p]:
        """cuDNN checks each result that it hands out, and the first one usually serves."""
        results = partial(self._backend.children, heuristics, Attr.ENGINEHEUR_RESULTS, Kind.ENGINECFG_DESCRIPTOR)
        if not all_at_once:
            yield from results(1)
        yield from results(self._backend.count(heuristics, Attr.ENGINEHEUR_RESULTS, Type.BACKEND_DESCRIPTOR))

    def _configured(self, graph: c_void_p, number: int, knobs: Knobs) -> Offer:
        backend = self._backend
        engine = backend.make(
            Kind.ENGINE_DESCRIPTOR,
            {Attr.ENGINE_OPERATION_GRAPH: descriptors(graph), Attr.ENGINE_GLOBAL_INDEX: int64s(number)}
            | self._on_device(Attr.ENGINE_DEVICEPROP, None),
        )

        def build() -> Plan:
            choices = [
                backend.make(
                    Kind.KNOB_CHOICE_DESCRIPTOR,
                    {
                        Attr.KNOB_CHOICE_KNOB_TYPE: (Type.KNOB_TYPE, [knob_number(name)]),
                        Attr.KNOB_CHOICE_KNOB_VALUE: int64s(value),
                    },
                )
                for name, value in knobs
            ]
            attributes = {Attr.ENGINECFG_ENGINE: descriptors(engine)}
            if choices:
                attributes[Attr.ENGINECFG_KNOB_CHOICES] = descriptors(*choices)
            return self._build(backend.make(Kind.ENGINECFG_DESCRIPTOR, attributes))

        return Offer(number, knobs, self._notes(engine), build)

    def _knobs(self, config: c_void_p) -> Knobs:
        with ExitStack() as cleanup:
            backend = Backend(self._cudnn, cleanup)
            chosen = sorted(
                (
                    backend.values(choice, Attr.KNOB_CHOICE_KNOB_TYPE, Type.KNOB_TYPE)[0],
                    backend.values(choice, Attr.KNOB_CHOICE_KNOB_VALUE, Type.INT64)[0],
                )
                for choice in backend.children(
                    config, Attr.ENGINECFG_KNOB_CHOICES, Kind.KNOB_CHOICE_DESCRIPTOR, _MOST_KNOBS
                )
            )
        return tuple((knob_name(number), value) for number, value in chosen if value != _UNSET)

    def _notes(self, engine: c_void_p) -> tuple[str, ...]:
        numerical = self._backend.values(engine, Attr.ENGINE_NUMERICAL_NOTE, Type.NUMERICAL_NOTE, _MOST_NOTES)
        behavior = self._backend.values(engine, Attr.ENGINE_BEHAVIOR_NOTE, Type.BEHAVIOR_NOTE, _MOST_NOTES)
        return (
            *(note.name for note in Note if note in numerical),
            *(note.name for note in Behavior if note in behavior),
        )

    def _build(self, config: c_void_p) -> Plan:
        plan = self._backend.make(
            Kind.EXECUTION_PLAN_DESCRIPTOR,
            {Attr.EXECUTION_PLAN_ENGINE_CONFIG: descriptors(config)}
            | self._on_device(Attr.EXECUTION_PLAN_DEVICEPROP, Attr.EXECUTION_PLAN_HANDLE),
        )
        (workspace,) = self._backend.values(plan, Attr.EXECUTION_PLAN_WORKSPACE_SIZE, Type.INT64)
        return Plan(workspace, partial(self._execute, plan))

    def _execute(self, plan: c_void_p, pointers: Pointers, workspace: int, workspace_size: int) -> None:
        names = ["x", "w", "y", "z", "bias"] if self._conv.activation else ["x", "w", "y"]
        with ExitStack() as cleanup:
            pack = Backend(self._cudnn, cleanup).make(
                Kind.VARIANT_PACK_DESCRIPTOR,
                {
                    Attr.VARIANT_PACK_UNIQUE_IDS: int64s(*(_UIDS[name] for name in names)),
                    Attr.VARIANT_PACK_DATA_POINTERS: (Type.VOID_PTR, [pointers[name] for name in names]),
                    Attr.VARIANT_PACK_WORKSPACE: (Type.VOID_PTR, [workspace]),
                },
            )
            self._cudnn.call("cudnnBackendExecute", self._cudnn.handle, plan, pack)
