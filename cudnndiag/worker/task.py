"""What an operation gives the child: `TASK` in its package `device`. `job.py` does the rest for all of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from ctypes import c_void_p
from typing import Any, NamedTuple

from cudnndiag.core.results.evidence import Check
from cudnndiag.core.subjects import Problem
from cudnndiag.worker.buffers import Buffer
from cudnndiag.worker.conversion import Relayout
from cudnndiag.worker.launches import Device, Kernels
from cudnndiag.worker.library import Cudnn
from cudnndiag.worker.plan import Offer, Plan, Planner, Pointers


class Machine(NamedTuple):
    cudnn: Cudnn
    gpu: Device | None
    described: c_void_p | None  # the stand-in for a GPU, where this cuDNN takes one
    memory: int  # of that GPU
    sm: int | None = None
    least_memory: int | None = None  # of an approximate target, whose `memory` is the most that it can have

    def room_beside(self, tensors: int) -> int:
        """For a workspace. Where the tensors surely fit, so must it."""
        if self.least_memory is not None and tensors <= self.least_memory:
            return self.least_memory - tensors
        return self.memory - tensors


class Bench(ABC):
    """A problem's tensors on the device. `prepare` comes once, then `arm` before each execution and `inspect` after."""

    pointers: Pointers
    unchecked: str | None = None  # why the result cannot be compared with a reference
    kernels: Kernels | None = None

    @property
    def reference_is_kept(self) -> bool:
        """Whether checking again costs next to nothing."""
        return False

    @abstractmethod
    def prepare(self) -> None: ...

    def arm(self, workspace: Buffer) -> None:
        workspace.spoil()

    def inspect(self, workspace: Buffer, notes: Collection[str]) -> tuple[Check, int]:
        """What the execution left behind, and a checksum of the result. Not called where it is `unchecked`."""
        raise NotImplementedError


class Step(NamedTuple):
    """A call beside the operation itself, which is run and checked before it."""

    name: str
    bench: Callable[[Device, ExitStack], Bench]
    execute: Callable[[Pointers], None]


class Task(ABC):
    """One problem through one API. What it makes lives until `cleanup` closes."""

    problem: Problem

    @abstractmethod
    def __init__(self, machine: Machine, message: dict[str, Any], api: str, cleanup: ExitStack) -> None:
        """Reads the problem from its message, and does not call cuDNN yet."""

    @abstractmethod
    def planner(self) -> Planner:
        """Describes the problem to cuDNN. Raises `RefusalError`."""

    @abstractmethod
    def bench(self, gpu: Device, cleanup: ExitStack) -> Bench:
        """Raises `OutOfMemoryError`."""

    def steps(self) -> Iterator[Step]:
        return iter(())

    def relayouts(self) -> list[Relayout]:
        """What a layer in the other layout would have to convert."""
        return []

    def execute(self, plan: Plan, pointers: Pointers, workspace: Buffer) -> None:
        plan.execute(pointers, workspace.address, workspace.size)

    def exclusion(self, offer: Offer) -> str | None:
        """Why the problem's settings rule this one out."""
        if self.problem.deterministic and "NONDETERMINISTIC" in offer.notes:
            return "it is not deterministic"
        return None

    def is_last_resort(self, offer: Offer) -> bool:
        return False

    def is_blocked(self, offer: Offer) -> bool:
        """Whether PyTorch would go on to the next one."""
        return False
