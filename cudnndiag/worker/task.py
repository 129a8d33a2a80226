"""What an operation gives the child: `TASK` in its module `device/task`. `job.py` does the rest for all of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from ctypes import c_void_p
from typing import Any, NamedTuple

from cudnndiag.core.results.evidence import Shortage
from cudnndiag.core.subjects import Problem
from cudnndiag.graph.graph import GraphWithRoles
from cudnndiag.worker.backend import Backend
from cudnndiag.worker.conversion import Relayout
from cudnndiag.worker.device import Device
from cudnndiag.worker.engines import EnginePlanner
from cudnndiag.worker.library import Cudnn
from cudnndiag.worker.plan import Plan, Planner, Pointers
from cudnndiag.worker.verify.bench import Bench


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


class ShortageError(Exception):
    def __init__(self, shortage: Shortage) -> None:
        self.shortage = shortage


class Step(NamedTuple):
    """A call beside the operation itself, which is run and checked before it."""

    name: str
    bench: Callable[[Device, ExitStack], Bench]
    execute: Callable[[Pointers], None]


class Task(ABC):
    """One problem through one API. What it makes lives until `cleanup` closes."""

    def __init__(self, machine: Machine, message: dict[str, Any], api: str, cleanup: ExitStack) -> None:
        self.machine, self.api, self.cleanup = machine, api, cleanup
        self.problem = self.read(message)

    @abstractmethod
    def read(self, message: dict[str, Any]) -> Problem: ...

    @abstractmethod
    def graph(self) -> GraphWithRoles:
        """With the problem's engine and knobs."""

    @abstractmethod
    def bench(self, gpu: Device, cleanup: ExitStack) -> Bench:
        """It has a pointer for each of the graph's arguments. Raises `OutOfMemoryError`."""

    def planner(self) -> Planner:
        """Describes the problem to cuDNN. Raises `RefusalError`."""
        return EnginePlanner(Backend(self.machine.cudnn, self.cleanup), self.graph(), self.machine.described)

    def workspace_for(self, plan: Plan) -> int:
        """The size to pass. Raises `ShortageError`."""
        limit = self.problem.workspace_limit
        if limit is not None and plan.workspace > limit:
            raise ShortageError(Shortage("limit", plan.workspace, limit))
        return plan.workspace

    def steps(self) -> Iterator[Step]:
        return iter(())

    def relayouts(self) -> list[Relayout]:
        """What a layer in the other layout would have to convert."""
        return []
