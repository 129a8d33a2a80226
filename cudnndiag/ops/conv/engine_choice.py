"""How frameworks choose a convolution's engine: those that PyTorch passes over, errata files, and autotuning."""

from dataclasses import replace
from typing import Any

from cudnndiag.core.cudnn.status import version_number
from cudnndiag.core.results.evidence import Attempt, Environment
from cudnndiag.core.results.finding import Candidate, Fix
from cudnndiag.core.words import size
from cudnndiag.ops.conv.blocks import PYTORCH_BLOCKS, Block, pytorch_blocks
from cudnndiag.ops.conv.conv import Conv
from cudnndiag.ops.conv.names import FRONTEND_OPERATIONS
from cudnndiag.ops.conv.rules.alternatives import TF32_IN_JAX, TF32_IN_PYTORCH

_BENCHMARK_LIMIT = 10  # how many of the heuristics' results PyTorch times by default


def is_blocked(conv: Conv, attempt: Attempt, environment: Environment) -> bool:
    version = version_number(environment.cudnn_version or "0")
    return attempt.api == "graph" and pytorch_blocks(conv, attempt.id, version, environment.sm)


def _rule(block: Block, prefix: str = "") -> dict[str, Any]:
    operation = FRONTEND_OPERATIONS[block.pass_]
    return {
        "rule_id": f"{prefix}{operation}_eng{block.engine}",
        "operation": operation,
        "engine": block.engine,
        "cudnn_version_start": block.first_version,
        "cudnn_version_end": block.end_version,
    }


def errata_against(pass_: str, engine: int) -> dict[str, Any]:
    """A file for CUDNN_ERRATA_JSON_FILE.

    It takes the place of PyTorch's built-in rules, so it repeats them. They then hold for every rank and GPU, which can
    cost speed but never a protection.
    """
    # PyTorch compares the range with the cuDNN that it was compiled against, so the range is left open.
    built_in = [_rule(block, "pytorch_") for block in PYTORCH_BLOCKS]
    return {"version": 1, "rules": [_rule(Block(pass_, engine)), *built_in]}


def blocking(conv: Conv, culprit: Attempt, fix: Fix) -> Fix:
    engine = culprit.id
    # A fused graph numbers its engines differently, and no errata rule names those.
    if engine is None or culprit.api != "graph" or conv.activation:
        return fix
    pytorch = (
        f"block engine {engine} for every shape: add --save-errata FILE, and set CUDNN_ERRATA_JSON_FILE to that file. "
        "The file replaces PyTorch's own rules, so it includes them."
    )
    return replace(fix, pytorch=pytorch, errata=errata_against(conv.pass_, engine))


def tuning(conv: Conv, candidate: Candidate, used: Attempt, faster: Attempt, rank: int | None) -> Candidate:
    pytorch = ["torch.backends.cudnn.benchmark = True"]
    jax = ["leave XLA's autotuning on (XLA_FLAGS=--xla_gpu_autotune_level=4, the default)"]
    if faster.api == "graph" and (rank is None or rank >= _BENCHMARK_LIMIT):
        pytorch.append("torch.backends.cudnn.benchmark_limit = 0")
    if rank == 0 and (faster.workspace or 0) > (used.workspace or 0):
        # It is the first choice already, so the program passed it over, as PyTorch does when memory is short.
        pytorch = [f"leave {size(faster.workspace or 0)} of the GPU's memory free for the workspace"]
    if conv.dtype == "f32" and "TENSOR_CORE" in faster.notes and "TENSOR_CORE" not in used.notes:
        summary = f"{candidate.summary}, which computes in TF32 and so changes the results"
        candidate = replace(candidate, summary=summary, changes_layer=True)
        pytorch.append(TF32_IN_PYTORCH)
        jax.append(TF32_IN_JAX)
    return replace(candidate, pytorch="; ".join(pytorch), jax="; ".join(jax))
