"""Files for CUDNN_ERRATA_JSON_FILE, which make PyTorch pass over an engine.

Such a file takes the place of PyTorch's built-in rules, so every file that we offer repeats them. They then hold for
every rank and GPU, which can cost speed but never a protection.
"""

from dataclasses import replace
from typing import Any

from cudnndiag.core.results.finding import Fix
from cudnndiag.ops.conv.blocks import PYTORCH_BLOCKS, Block
from cudnndiag.ops.conv.conv import Conv
from cudnndiag.ops.conv.names import FRONTEND_OPERATIONS

Rule = dict[str, Any]


def _rule(block: Block, prefix: str = "") -> Rule:
    operation = FRONTEND_OPERATIONS[block.pass_]
    return {
        "rule_id": f"{prefix}{operation}_eng{block.engine}",
        "operation": operation,
        "engine": block.engine,
        "cudnn_version_start": block.first_version,
        "cudnn_version_end": block.end_version,
    }


def blocking(pass_: str, engine: int) -> dict[str, Any]:
    # PyTorch compares the range with the cuDNN that it was compiled against, so the range is left open.
    built_in = [_rule(block, "pytorch_") for block in PYTORCH_BLOCKS]
    return {"version": 1, "rules": [_rule(Block(pass_, engine)), *built_in]}


def with_errata(fix: Fix, conv: Conv, engine: int) -> Fix:
    pytorch = (
        f"block engine {engine} for every shape: add --save-errata FILE, and set CUDNN_ERRATA_JSON_FILE to that file. "
        "The file replaces PyTorch's own rules, so it includes them."
    )
    return replace(fix, pytorch=pytorch, errata=blocking(conv.pass_, engine))
