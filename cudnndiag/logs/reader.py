"""What an operation gives the readers of text: `READER` in its module `reader`."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from cudnndiag.core.subjects import Knobs, Problem, Subject, Unknown
from cudnndiag.logs.observed import Described, Misaligned, Observed
from cudnndiag.logs.records import Record

Span = tuple[int, int]
# It tells `observed` what it finds in a text, and gives the spans that it has dealt with. Later ones do not see those,
# so that a status is reported once, by the one that knows the most about it.
PasteFormat = Callable[[str, Observed], Iterable[Span]]


class Arguments(NamedTuple):
    """What one record of cuDNN's log is about."""

    described: Described
    api: str
    id: int | None = None  # a reader gives only a legacy algorithm; `KnownCalls` adds an engine and its knobs
    knobs: Knobs = ()
    remark: str | None = None  # what the subject cannot hold
    null: str | None = None  # an argument that was a null pointer
    is_part: bool = False  # a descriptor or a node, which gets no entry of its own unless it is refused
    mark: Hashable = None  # for a call that only adds to another; see `Subject.as_in_the_program`
    misaligned: tuple[Misaligned, ...] = ()


class Mention(NamedTuple):
    """A failure in a pasted text, with what stands around it."""

    call: str | None
    line: str = ""
    before: str = ""
    after: str = ""


class Reader:
    # A pattern for what follows "function cudnn" in the records that it wants to see even when they do not fail.
    # Every record that it matches costs time. Those of the graph API's graphs, plans and executions are always read.
    wanted = ""
    # Words in the reasons of cuDNN's tracebacks. They tell whether a call failed where its status is not logged.
    harmless_reasons: tuple[str, ...] = ()  # in the last reason of a call that went on to succeed
    final_reasons: tuple[str, ...] = ()  # in the last reason of an execution that gave up
    probe_reasons: tuple[str, ...] = ()  # in any reason, where cuDNN only tried a descriptor of its own

    def formats(self) -> tuple[PasteFormat, ...]:
        """It imports them, since compiling their patterns takes a while and cuDNN's own log needs none."""
        return ()

    def arguments(self, record: Record) -> Arguments | None:
        """None where the record is not about this operation."""
        return None

    def recognise(self, graph: Problem) -> Described | None:
        """What a whole logged `Graph` is, where this operation knows it. Its `as_logged` is what a replay runs."""
        return None

    def subject_of_call(self, call: str) -> Subject | None:
        """From a call's name alone, where its arguments are not logged."""
        return None

    def subject_near(self, mention: Mention) -> Subject | None:
        return None


def arguments_of(record: Record, readers: Sequence[Reader]) -> Arguments | None:
    return next(filter(None, (reader.arguments(record) for reader in readers)), None)


def subject_of_call(call: str, readers: Sequence[Reader]) -> Subject:
    return next(filter(None, (reader.subject_of_call(call) for reader in readers)), Unknown())


def subject_near(mention: Mention, readers: Sequence[Reader]) -> Subject:
    return next(filter(None, (reader.subject_near(mention) for reader in reversed(readers))), Unknown())
