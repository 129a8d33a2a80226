"""The part that runs in the worker."""

from cudnndiag.ops.graph.device.task import GraphTask

TASK = GraphTask
