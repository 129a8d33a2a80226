"""Finds convolutions in cuDNN's log and in error text."""

from cudnndiag.core.subjects import Subject
from cudnndiag.logs.reader import Arguments, Mention, PasteFormat, Reader
from cudnndiag.logs.records import Record
from cudnndiag.ops.conv.conv import Fragment
from cudnndiag.ops.conv.records import pass_in, read_arguments


class ConvReader(Reader):
    wanted = (
        r"Convolution|(?:Get|Find)Convolution(?:Forward|Backward|[2N]dForward)|AddTensor"
        r"|BackendFinalize\(\) called:\ni! +descriptor: type=CUDNN_BACKEND_OPERATION_CONV"
    )
    harmless_reasons = ("Desc->isNHWC()", "getXDescriptor(conv", "getYDescriptor(conv", "getWDescriptor(conv")
    final_reasons = ("make_convolution_plan",)
    probe_reasons = ("Descriptor(conv",)

    def formats(self) -> tuple[PasteFormat, ...]:
        from cudnndiag.ops.conv.pastes import frontend, hints, julia, pytorch, tensorflow, xla

        return (pytorch.read, xla.read, frontend.read, tensorflow.read, julia.read, hints.read_no_algorithm)

    def arguments(self, record: Record) -> Arguments | None:
        return read_arguments(record)

    def subject_of_call(self, call: str) -> Subject | None:
        pass_ = pass_in(call)
        return Fragment(pass_=pass_) if pass_ else None

    def subject_near(self, mention: Mention) -> Subject | None:
        from cudnndiag.ops.conv.pastes.hints import pass_of_mention

        pass_ = pass_of_mention(mention)
        return Fragment(pass_=pass_) if pass_ else None


READER = ConvReader()
