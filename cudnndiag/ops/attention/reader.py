"""Finds attentions in cuDNN's log and in error text."""

from cudnndiag.core.subjects import Problem, Subject
from cudnndiag.graph.graph import Graph
from cudnndiag.logs.observed import Described
from cudnndiag.logs.reader import Mention, PasteFormat, Reader
from cudnndiag.ops.attention.recognise import recognise


class AttentionReader(Reader):
    def formats(self) -> tuple[PasteFormat, ...]:
        from cudnndiag.ops.attention.pastes import errors, xla

        return (xla.read, errors.read)

    def recognise(self, graph: Problem) -> Described | None:
        return recognise(graph) if isinstance(graph, Graph) else None

    def subject_near(self, mention: Mention) -> Subject | None:
        from cudnndiag.ops.attention.pastes import errors

        return errors.subject_near(mention)


READER = AttentionReader()
