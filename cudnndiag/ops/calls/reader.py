"""Finds calls in cuDNN's log and in error text."""

import re
from dataclasses import replace

from cudnndiag.core.dtypes import dtype_named
from cudnndiag.core.subjects import Subject
from cudnndiag.logs.numbers import enum_name, numbers, real_in
from cudnndiag.logs.observed import Described
from cudnndiag.logs.reader import Arguments, Mention, PasteFormat, Reader
from cudnndiag.logs.records import Record, Section
from cudnndiag.ops.calls.call import LENGTHS, Call, Operand, Value, call_named, tensor_name

_TENSOR_TYPES = ("cudnnTensorDescriptor_t", "cudnnRNNDataDescriptor_t")
_OF_A_TENSOR = ("dataType", "nbDims", "dimA", "strideA")
_NO_SETTING = re.compile(
    r"handle|streamId|device\w*|cudaDeviceId|multiProcessorCount|driverVer|maxShared\w*|totalGlobalMem|memoryBusWidth"
    r"|seed|paddingFill|exponentialAverageFactor"
)
_MOST_TENSORS = 16
_MOST_SETTINGS = 40


def read_call(record: Record) -> Call | None:
    call = call_named(record.function)
    if call is None:
        return None
    tensors: dict[str, Operand] = {}
    settings: dict[str, Value] = {}
    nulls = []
    for section in record.sections:
        is_tensor = section.type in _TENSOR_TYPES
        if is_tensor and (tensor := _tensor(section)):
            tensors.setdefault(tensor.name, tensor)
        for name, text in section.fields.items():
            if text == "NULL_PTR":
                nulls.append(name)
            elif not (is_tensor and name in _OF_A_TENSOR) and (value := _setting(call, name, text)) is not None:
                settings.setdefault(name, value)
    return replace(
        call,
        tensors=tuple(tensors.values())[:_MOST_TENSORS],
        settings=tuple(settings.items())[:_MOST_SETTINGS],
        nulls=tuple(nulls[:_MOST_SETTINGS]),
    )


def _tensor(section: Section) -> Operand | None:
    fields = section.fields
    shape = numbers(fields.get("dimA"))
    if shape is None:
        return None
    return Operand(tensor_name(section.name)[:60], shape, _word(fields.get("dataType")), numbers(fields.get("strideA")))


def _word(text: str | None) -> str | None:
    name = enum_name(text)
    return (dtype_named(name) or name) if re.fullmatch(r"[A-Z]\w{1,80}", name) else None


def _setting(call: Call, name: str, text: str) -> Value | None:
    # Elsewhere than in LRN, alpha and beta only scale the result.
    scales = name.startswith(("alpha", "beta")) and call.function != "cudnnSetLRNDescriptor"
    if scales or len(name) > 60 or _NO_SETTING.fullmatch(name):
        return None
    if name in LENGTHS:
        lengths = [int(word) for word in re.findall(r"-?\d{1,10}", text)]
        return (min(lengths), max(lengths)) if lengths else None
    if text.startswith("["):
        return numbers(text)
    if re.fullmatch(r"-?\d{1,20}", text):
        return int(text)
    real = real_in(text)
    return _word(text) if real is None else real


class CallReader(Reader):
    # Only executions. cudnnScaleTensor and cudnnTransformTensor are left out, since cuDNN calls them itself.
    wanted = (
        r"(?:BatchNormalization|Normalization|RNN|Pooling|Softmax|Activation|Dropout|LRNCrossChannel|MultiHeadAttn"
        r"|DivisiveNormalization|SpatialTf(?:Sampler|GridGenerator))(?:Forward|Backward)"
        r"|CTCLoss|ReduceTensor|OpTensor|FusedOpsExecute"
    )
    harmless_reasons = ("canRunSemiPersist",)

    def formats(self) -> tuple[PasteFormat, ...]:
        from cudnndiag.ops.calls.pastes import read_julia, read_tensorflow

        return (read_tensorflow, read_julia)

    def arguments(self, record: Record) -> Arguments | None:
        call = read_call(record)
        return Arguments(Described(call), "legacy", is_part=not record.is_execution) if call else None

    def subject_of_call(self, call: str) -> Subject | None:
        return call_named(call)

    def subject_near(self, mention: Mention) -> Subject | None:
        from cudnndiag.ops.calls.pastes import call_near

        return call_near(mention)


READER = CallReader()
