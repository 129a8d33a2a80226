"""The part that runs in the worker."""

from cudnndiag.ops.conv.device.task import ConvTask

TASK = ConvTask
