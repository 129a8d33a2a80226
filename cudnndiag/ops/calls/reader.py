"""Finds calls in cuDNN's log and in error text."""

from cudnndiag.core.subjects import Subject
from cudnndiag.logs.observed import Described
from cudnndiag.logs.reader import Arguments, Mention, PasteFormat, Reader
from cudnndiag.logs.trace.records import Record
from cudnndiag.ops.calls.call import call_named
from cudnndiag.ops.calls.records import read_call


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
