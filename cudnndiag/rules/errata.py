"""Files for CUDNN_ERRATA_JSON_FILE, which make PyTorch pass over an engine.

Such a file takes the place of PyTorch's built-in rules, so every file that we offer repeats them. They then hold for
every rank and GPU, which can cost speed but never a protection.
"""

from collections.abc import Iterable
from typing import Any

from cudnndiag.model.algorithms import FRONTEND_OPERATIONS
from cudnndiag.model.blocks import PYTORCH_BLOCKS, Block
from cudnndiag.model.report import Report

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


def _file_of(rules: Iterable[Rule]) -> dict[str, Any]:
    built_in = [_rule(block, "pytorch_") for block in PYTORCH_BLOCKS]
    own = {rule["rule_id"]: rule for rule in rules if rule not in built_in}
    return {"version": 1, "rules": [*own.values(), *built_in]}


def blocking(pass_: str, engine: int) -> dict[str, Any]:
    # PyTorch compares the range with the cuDNN that it was compiled against, so the range is left open.
    return _file_of([_rule(Block(pass_, engine))])


def errata_file(report: Report) -> dict[str, Any] | None:
    """Every rule that the report's fixes offer, and then PyTorch's own. None if no fix offers one."""
    offered = [fix.errata for finding in report.findings for fix in finding.fixes if fix.errata]
    return _file_of(rule for file in offered for rule in file["rules"]) if offered else None
