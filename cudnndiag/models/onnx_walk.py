"""Follows an ONNX model node by node, into the subgraphs that a run would enter."""

import os
from collections import ChainMap
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError
from onnx import helper

from cudnndiag.core.errors import InputError
from cudnndiag.core.files.file_kinds import ONNX, SUITE, kind_of, refuse_other_kind
from cudnndiag.core.results.where import Where
from cudnndiag.core.words import shorten
from cudnndiag.models.onnx_inference import OWN_DOMAINS, Inference, InvalidNodeError, only_element, stored_value
from cudnndiag.models.onnx_sizes import UNNAMED, Inputs, Value, computed_from, either

_LARGEST_MESSAGE = 2 << 30
Scope = MutableMapping[str, Value]
# Nothing is known of it, and no stored size may stand in for it.
_UNKNOWABLE = Value(open_sizes=frozenset([UNNAMED]))
_FIRST_WITH_DEFAULTS = 4  # the version of the format from which an input's initializer can be overridden


def read_model(path: str) -> Any:
    try:
        # A larger file is no protobuf message, and is not read into memory to find that out.
        fits = os.path.getsize(path) <= _LARGEST_MESSAGE
        model = onnx.load(path, format="protobuf", load_external_data=False) if fits else None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except DecodeError:
        model = None
    if model is None or not model.HasField("graph") or not model.opset_import:
        if kind_of(path) is SUITE:
            raise InputError(f"{path} is no ONNX model, but a suite: give it a name that ends in .toml.")
        refuse_other_kind(path, ONNX)
        raise InputError(f"{path} is no ONNX model, or it is damaged or cut short.")
    return model


def subgraphs(node: Any) -> Iterator[Any]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        else:
            yield from attribute.graphs


def graphs_in(graph: Any) -> Iterator[Any]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from graphs_in(inner)


def weight_files(path: str) -> list[str]:
    """They are never read, but no result may overwrite one."""
    graphs = list(graphs_in(read_model(path).graph))
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    tensors += [attribute.t for graph in graphs for node in graph.node for attribute in node.attribute]
    names = {str(entry.value) for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return list(filter(os.path.isfile, (os.path.join(os.path.dirname(path), name) for name in sorted(names))))


class Visit(NamedTuple):
    node: Any
    inputs: Sequence[Value]
    is_known: bool = False  # ONNX specifies its operator
    fault: str | None = None  # how it breaks that specification
    in_doubt: bool = False  # it is in a branch that is either always or never taken, and which of these is not known

    @property
    def where(self) -> Where:
        return Where(str(self.node.name or next(iter(self.node.output), self.node.op_type)))


def visits(model: Any, inputs: Inputs) -> list[Visit]:
    walk = _Walk(model, inputs)
    walk.graph(model.graph, {}, inputs.values())
    return walk.visits


class _Walk:
    def __init__(self, model: Any, inputs: Inputs) -> None:
        self.visits: list[Visit] = []
        self._inputs, self._inference = inputs, Inference(model)
        self._has_defaults = model.ir_version >= _FIRST_WITH_DEFAULTS
        self._made = {name for graph in graphs_in(model.graph) for node in graph.node for name in node.output}
        self._in_doubt = False

    def graph(self, graph: Any, outer: Scope, given: Scope) -> list[Value]:
        stored = {info.name: info.type for info in (*graph.output, *graph.value_info, *graph.input)}
        overridable = {info.name for info in graph.input if self._has_defaults}
        scope: Scope = ChainMap({}, outer)
        for sparse in graph.sparse_initializer:
            scope[sparse.values.name] = stored_value(sparse.values).resized(sparse.dims)
        for tensor in graph.initializer:
            scope[tensor.name] = stored_value(tensor)._replace(varies=tensor.name in overridable)
        for name, value in given.items():
            scope[name] = self._inputs.completed(value, stored.get(name))
        for node in graph.node:
            for name, value in zip(node.output, self._visit(node, scope), strict=True):
                if name:
                    scope[name] = self._inputs.completed(value, stored.get(name))
        return [scope.get(info.name, _UNKNOWABLE) for info in graph.output]

    def _visit(self, node: Any, scope: Scope) -> list[Value]:
        inputs = [scope.get(name, _UNKNOWABLE) if name else Value() for name in node.input]
        fault = None
        try:
            outputs = self._outputs(node, inputs, scope)
        except InvalidNodeError as error:
            fault, outputs = str(error), [computed_from(inputs)] * len(node.output)
        self.visits.append(Visit(node, inputs, self._inference.knows(node), fault, self._in_doubt))
        return outputs

    def _outputs(self, node: Any, inputs: list[Value], scope: Scope) -> list[Value]:
        for name in node.input:
            if name and name not in scope and name not in self._made:
                raise InvalidNodeError(f"nothing in the model gives its input {shorten(str(name), 60)!r}")
        bodies = list(subgraphs(node))
        follow = {"If": self._if, "Loop": self._loop, "Scan": self._scan}.get(node.op_type)
        if not bodies:
            return self._inference.outputs(node, inputs)
        if follow is None or node.domain not in OWN_DOMAINS:
            for body in bodies:
                self._call(body, scope, [computed_from(inputs)] * len(body.input))
            return [_UNKNOWABLE] * len(node.output)
        try:
            outputs = follow({each.name: helper.get_attribute_value(each) for each in node.attribute}, inputs, scope)
        except (IndexError, KeyError):
            raise InvalidNodeError("it lacks an input or an attribute that its subgraph needs") from None
        if len(outputs) < len(node.output):
            raise InvalidNodeError("it has more outputs than its subgraph gives")
        return outputs[: len(node.output)]

    def _call(self, body: Any, scope: Scope, arguments: Sequence[Value]) -> list[Value]:
        if len(arguments) != len(body.input):
            raise InvalidNodeError(f"its subgraph takes {len(body.input)} inputs, and is given {len(arguments)}")
        return self.graph(body, scope, {info.name: value for info, value in zip(body.input, arguments, strict=True)})

    def _if(self, attributes: dict[str, Any], inputs: list[Value], scope: Scope) -> list[Value]:
        condition, branches = inputs[0], (attributes["else_branch"], attributes["then_branch"])
        if (taken := only_element(condition)) is not None:
            results = self._call(branches[bool(taken)], scope, [])
        else:
            # A condition that follows from sizes and weights alone has one value, even where it cannot be worked out.
            before, self._in_doubt = self._in_doubt, self._in_doubt or not condition.varies
            try:
                results = list(map(either, *(self._call(branch, scope, []) for branch in branches)))
            finally:
                self._in_doubt = before
        return [_also_from(each, condition) for each in results]

    def _loop(self, attributes: dict[str, Any], inputs: list[Value], scope: Scope) -> list[Value]:
        body, carried = attributes["body"], inputs[2:]
        trips, goes_on = only_element(inputs[0]), only_element(inputs[1])
        gathered = [computed_from(inputs)] * (len(body.output) - 1 - len(carried))
        if goes_on is False or (trips is not None and trips < 1):
            return carried + gathered
        counter = Value(helper.make_tensor_type_proto(onnx.TensorProto.INT64, []), varies=True)
        flag = Value(helper.make_tensor_type_proto(onnx.TensorProto.BOOL, []), varies=True)
        state = [each._replace(constant=None, varies=True) for each in carried]
        # A size that one trip changes is unknown in the next, so this ends once no more sizes are lost.
        while True:
            _, *results = self._call(body, scope, [counter, flag, *state])
            if trips == 1:
                state = results[: len(state)]
                break
            later = [_after_a_trip(before, results[position]) for position, before in enumerate(state)]
            if later == state:
                break
            state = later
        return state + [
            computed_from([*inputs, each])._replace(type=each.type).resized(None) for each in results[len(state) :]
        ]

    def _scan(self, attributes: dict[str, Any], inputs: list[Value], scope: Scope) -> list[Value]:
        body, count = attributes["body"], attributes["num_scan_inputs"]
        if len(inputs) != len(body.input):  # the first version of Scan, which has lengths and a batch axis
            self._call(body, scope, [computed_from(inputs)] * len(body.input))
            return [_UNKNOWABLE] * len(body.output)
        state = [each._replace(constant=None, varies=True) for each in inputs[:-count]]
        slices, steps = [], None
        for sequence, axis in zip(inputs[-count:], attributes.get("scan_input_axes", [0] * count), strict=False):
            if (sizes := sequence.sizes) is not None:
                steps = sizes.pop(axis)
            slices.append(sequence.resized(sizes)._replace(varies=True))
        results = self._call(body, scope, state + slices)[len(state) :]
        for result, axis in zip(results, attributes.get("scan_output_axes", [0] * len(results)), strict=False):
            if (sizes := result.sizes) is not None:
                sizes.insert(axis % (len(sizes) + 1), steps)
            state.append(result.resized(sizes))
        return [_also_from(each, computed_from(inputs)) for each in state]


def _also_from(value: Value, source: Value) -> Value:
    return computed_from([value, source])._replace(type=value.type, constant=value.constant)


def _after_a_trip(before: Value, after: Value) -> Value:
    """A carried value's declared sizes stand in for unknown ones, but not for ones that were seen to change."""
    merged = either(before, after)
    if after.shape is not None and merged.shape is None and before.shape:
        return _also_from(merged, _UNKNOWABLE)
    return merged
