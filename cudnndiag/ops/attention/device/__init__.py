"""The part that runs in the worker."""

from cudnndiag.ops.attention.device.task import AttentionTask

TASK = AttentionTask
