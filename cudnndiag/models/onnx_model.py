"""Turns an ONNX model into a suite: its convolutions, its invalid nodes, and what else may reach cuDNN."""

import re
import shlex
from collections.abc import Mapping

import onnx
import onnx.inliner

from cudnndiag.core.errors import InputError
from cudnndiag.core.results.finding import Finding
from cudnndiag.core.tensor import Shape
from cudnndiag.core.words import listing, shorten
from cudnndiag.models.found_layers import FoundLayers
from cudnndiag.models.onnx_conv import Convolution, is_convolution, lacks_sizes
from cudnndiag.models.onnx_file import graphs_in, read_model
from cudnndiag.models.onnx_sizes import Inputs, Value
from cudnndiag.models.onnx_walk import Visit, visits
from cudnndiag.ops.suite import Suite

# Runtimes keep adding variants of these, so a part of the name counts. An EPContext holds a compiled graph.
_LAYER = re.compile(r"(?i:conv(?!er[stg])|attention|attn|sdpa|lstm)|GRU|Gru|RNN|Rnn|EPContext")
# ONNX Runtime's CUDA provider calls cuDNN for these too. Nearly every model has some, so they leave the verdict alone.
_BETWEEN_LAYERS = re.compile(r"Pool|^(Batch|Instance)Normalization$|^LRN$|Softmax$|^Reduce|^ArgM(ax|in)$")


def suite_of_onnx(path: str, shapes: Mapping[str, Shape]) -> Suite:
    try:
        model = read_model(path)
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        inputs = Inputs(model.graph, shapes)
        visited = visits(model, inputs)
    except InputError:
        raise
    except (onnx.checker.ValidationError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{path} is no valid ONNX model: {shorten(' '.join(str(error).split()), 300)}") from None
    # A function that could not be put in place hides its nodes' sizes.
    hidden = (node for function in model.functions for graph in graphs_in(function) for node in graph.node)
    found = FoundLayers()
    for visit in [*visited, *(Visit(node, [Value()] * len(node.input), is_known=True) for node in hidden)]:
        _add(visit, found)
    suite = found.suite()
    needs_sizes = any(is_convolution(each.node) and (lacks_sizes(each) or each.in_doubt) for each in visited)
    if needs_sizes and not suite.faults and (unset := inputs.left_open()):
        raise _asking_for(unset, path)
    return suite


def _example_size(axis: int, declared: str) -> str:
    if declared.isdecimal():
        return declared
    return "224" if axis > 1 else "1"


def _asking_for(unset: Mapping[str, str], path: str) -> InputError:
    name, sizes = next(iter(unset.items()))
    example = ",".join(_example_size(axis, size) for axis, size in enumerate(sizes.split(",")))
    inputs = shorten(listing(f"{name} [{sizes}]" for name, sizes in unset.items()), 600)
    return InputError(
        f"{path} leaves sizes open in {inputs}. Give them with --input-shape, or input_shapes in Python "
        f"(example: --input-shape {shlex.quote(f'{name}={example}')})."
    )


def _add(visit: Visit, found: FoundLayers) -> None:
    kind = shorten(str(visit.node.op_type), 60)
    has_filter = not visit.is_known and {"group", "strides"} <= {each.name for each in visit.node.attribute}
    if visit.in_doubt and (visit.fault or is_convolution(visit.node)):
        found.gap("A node was not checked, since it is not known whether its branch of an If is taken", visit.where)
    elif is_convolution(visit.node) and not lacks_sizes(visit):
        _add_convolution(visit, found)
    elif visit.fault:
        _add_fault(visit, Finding("invalid-node", visit.fault), found)
    elif is_convolution(visit.node):
        found.gap("A node was not checked, since its sizes cannot be inferred", visit.where)
    elif _LAYER.search(kind) or has_filter:
        found.gap(
            f"{kind} may reach cuDNN and was not checked, since only Conv and ConvTranspose are read", visit.where
        )
    elif _BETWEEN_LAYERS.search(kind):
        found.notice("Pooling, normalization, softmax and reductions are not run through cuDNN here", visit.where)
    elif not visit.is_known:
        found.notice(f"{kind} is not one of ONNX's operators, and is taken not to use cuDNN", visit.where)


def _add_convolution(visit: Visit, found: FoundLayers) -> None:
    fault = Finding("invalid-node", visit.fault) if visit.fault else None
    try:
        convolution = Convolution(visit)
        fault = convolution.fault() or fault
        found.add("conv", convolution.options(), visit.where)
    except (ArithmeticError, TypeError, ValueError):
        fault = fault or Finding("invalid-node", "its inputs and attributes do not fit together")
    if fault:
        _add_fault(visit, fault, found)


def _add_fault(visit: Visit, fault: Finding, found: FoundLayers) -> None:
    node = f"{shorten(str(visit.node.op_type), 60)} node {shorten(str(visit.where.module), 80)!r}"
    fault.message = f"the {node} is not valid ONNX: {fault.message}"
    found.fault(fault, visit.where)
