"""Runs one convolution through one API, and reports each attempt as it happens."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from ctypes import c_void_p
from dataclasses import asdict, replace
from functools import partial
from typing import NamedTuple

from cudnndiag.model.blocks import pytorch_blocks
from cudnndiag.model.conv import RESULTS, Conv
from cudnndiag.model.evidence import ENGINE_SEARCH, Shortage
from cudnndiag.model.exactness import bias_gradient_as_conv
from cudnndiag.model.status import SUCCESS, is_kind
from cudnndiag.worker.buffers import Buffer
from cudnndiag.worker.channel import Event
from cudnndiag.worker.graph import GraphPlanner
from cudnndiag.worker.launches import Device, DeviceError, OutOfMemoryError
from cudnndiag.worker.legacy import BiasCalls, LegacyPlanner
from cudnndiag.worker.library import Cudnn, RefusalError
from cudnndiag.worker.plan import Offer, Plan, Planner
from cudnndiag.worker.verify import Workbench

_TIMED_RUNS = 3


class Machine(NamedTuple):
    cudnn: Cudnn
    gpu: Device | None
    described: c_void_p | None  # the stand-in for a GPU, where this cuDNN takes one
    memory: int  # of that GPU
    sm: int | None = None


class RuinedError(Exception):
    """The context may be of no further use, so the process must end."""


class _NothingFitsError(Exception):
    """The tensors do not fit, so no other algorithm is worth trying."""


class _ShortageError(Exception):
    def __init__(self, shortage: Shortage) -> None:
        self.shortage = shortage


class Job:
    """Emits `begin` before an attempt and `attempt` after it, so that the parent knows whom to blame for a crash.

    An attempt's outcome is `ran`, `built` (no GPU), `accepted` (descriptors only), `refused`, `skipped` or `crashed`.
    """

    def __init__(self, machine: Machine, request: Event, emit: Callable[[Event], None]) -> None:
        self._machine, self._emit = machine, emit
        self._conv = Conv.from_message(request["conv"]).lifted()
        self._api, self._every, self._timed = request["api"], request["every"], request["timed"]
        self._settled = set(request.get("skip", ()))
        self._resumed, self._traced = "skip" in request, request["traced"]
        self._cleanup = ExitStack()
        self._workbench: Workbench | None = None

    def run(self) -> None:
        with self._cleanup, suppress(_NothingFitsError):
            if not self._traced:
                self._cleanup.enter_context(self._machine.cudnn.unlogged())
            self._attempt({}, self._search)

    def _attempt(self, identity: Event, work: Callable[[], Event | None]) -> str | None:
        self._machine.cudnn.last_error()  # what is left there belongs to earlier calls
        self._emit({"event": "begin", **identity})
        try:
            result = work()
        except RefusalError as refusal:
            result = {"outcome": "refused", "call": refusal.call, "status": refusal.status, "reason": refusal.reason}
            if is_kind(refusal.status, "EXECUTION_FAILED") or self._context_is_ruined():
                result["outcome"] = "crashed"
        except _ShortageError as error:
            result = {"outcome": "refused", "shortage": error.shortage}
        except DeviceError as error:
            result = {"outcome": "crashed", "reason": f"the GPU reported {error}"}
        if result is None:
            return None
        self._emit({"event": "attempt", **identity, **result})
        if result["outcome"] == "crashed":
            raise RuinedError
        return str(result["outcome"])

    def _context_is_ruined(self) -> bool:
        try:
            if self._machine.gpu:
                self._machine.gpu.synchronize()
        except DeviceError:
            return True
        return False

    def _search(self) -> Event | None:
        """Its own result is for what befalls the convolution as a whole."""
        cudnn, gpu, described, memory, sm = self._machine
        conv = self._conv
        planner: Planner = (
            LegacyPlanner(cudnn, conv, self._cleanup)
            if self._api == "legacy"
            else GraphPlanner(cudnn, conv, self._cleanup, described)
        )
        self._bias = BiasCalls(cudnn, conv, self._cleanup) if conv.bias and not conv.activation else None
        if gpu is None and conv.bytes > memory:
            raise _ShortageError(Shortage("tensors", conv.bytes, memory))
        if gpu is None and (self._api == "legacy" or described is None):
            return {"outcome": "accepted"}
        if gpu and self._bias and conv.pass_ == "wgrad" and conv.well_formed and not self._resumed:
            work = partial(self._bias_gradient, gpu, self._bias)
            if self._attempt({"step": "bias-gradient"}, work) != "ran":
                return None
        tried = False
        for offer in self._in_order(planner.offers(self._every)):
            if offer.id in self._settled:
                continue
            tried = True
            identity = {"id": offer.id, "knobs": offer.knobs, "notes": offer.notes}
            ran = self._attempt(identity, partial(self._try, offer)) in ("ran", "built")
            # PyTorch would go on to the next engine, and others would not, so both are tried.
            blocked = self._api == "graph" and pytorch_blocks(conv, offer.id, cudnn.version, sm)
            if ran and not blocked and not self._every:
                break
            self._emit({"event": "begin"})
        if tried or self._resumed:
            return None
        return {
            "outcome": "refused",
            "call": ENGINE_SEARCH,
            "reason": cudnn.last_error(),
            "no_engine": True,
        }

    def _in_order(self, offers: Iterator[Offer]) -> Iterator[Offer]:
        """Frameworks pass over engines that round f32 inputs to f16, unless conversion was allowed."""
        last = []
        for offer in offers:
            if "DOWN_CONVERT_INPUTS" in offer.notes and self._conv.math != "allow-conversion":
                last.append(offer)
            else:
                yield offer
        yield from last

    def _try(self, offer: Offer) -> Event:
        conv, gpu = self._conv, self._machine.gpu
        if conv.deterministic and "NONDETERMINISTIC" in offer.notes:
            return {"outcome": "skipped", "reason": "it is not deterministic"}
        if conv.math == "fma" and "TENSOR_CORE" in offer.notes:
            return {"outcome": "skipped", "reason": "it uses tensor cores, which FMA math rules out"}
        plan = offer.build()
        if conv.workspace_limit is not None and plan.workspace > conv.workspace_limit:
            raise _ShortageError(Shortage("limit", plan.workspace, conv.workspace_limit))
        # The graph API takes no size, so it would write past the end. The legacy API is left to notice.
        if conv.workspace is not None and plan.workspace > conv.workspace and self._api == "graph":
            raise _ShortageError(Shortage("passed", plan.workspace, conv.workspace))
        if gpu is None:
            if plan.workspace > self._machine.memory - conv.bytes:
                raise _ShortageError(Shortage("workspace", plan.workspace, self._machine.memory - conv.bytes))
            self._settled.add(offer.id)
            return {"outcome": "built", "workspace": plan.workspace}
        self._emit({"event": "planned", "workspace": plan.workspace})
        if self._workbench is None:
            self._workbench = self._set_up(gpu, conv, self._cleanup)
        size = plan.workspace if conv.workspace is None else conv.workspace
        with ExitStack() as cleanup:
            try:
                workspace = Buffer(gpu, cleanup, size)
            except OutOfMemoryError:
                raise _ShortageError(Shortage("workspace", size, gpu.free_memory())) from None
            self._settled.add(offer.id)
            execute = partial(self._execute, plan, self._workbench, workspace)
            return self._measure(gpu, self._workbench, workspace, offer.notes, execute)

    def _set_up(self, gpu: Device, conv: Conv, cleanup: ExitStack, x_is_ones: bool = False) -> Workbench:
        try:
            with ExitStack() as so_far:
                workbench = Workbench(gpu, conv, so_far, x_is_ones)
                cleanup.push(so_far.pop_all())
        except OutOfMemoryError:
            shortage = Shortage("tensors", self._conv.bytes, gpu.free_memory())
            self._emit({"event": "attempt", "id": None, "knobs": (), "outcome": "refused", "shortage": shortage})
            raise _NothingFitsError from None
        workbench.prepare()
        return workbench

    def _execute(self, plan: Plan, workbench: Workbench, workspace: Buffer) -> None:
        plan.execute(workbench.pointers, workspace.address, workspace.size)
        if self._bias and self._conv.pass_ != "wgrad":
            self._bias.add(workbench.pointers["bias"], workbench.pointers[RESULTS[self._conv.pass_]])

    def _bias_gradient(self, gpu: Device, bias: BiasCalls) -> Event:
        with ExitStack() as cleanup:
            workbench = self._set_up(gpu, bias_gradient_as_conv(self._conv), cleanup, x_is_ones=True)
            execute = partial(bias.gradient, workbench.pointers["y"], workbench.pointers["w"])
            return self._measure(gpu, workbench, Buffer(gpu, cleanup, 0), (), execute)

    def _measure(
        self, gpu: Device, workbench: Workbench, workspace: Buffer, notes: tuple[str, ...], execute: Callable[[], None]
    ) -> Event:
        result: Event = {"outcome": "ran", "status": SUCCESS, "unchecked": workbench.unchecked}
        workbench.arm(workspace)
        gpu.timed(execute)
        if not workbench.unchecked:
            check, checksum = workbench.inspect(workspace, notes)
            if workbench.reference_is_kept or check.damaged:
                workbench.arm(workspace)
                with self._machine.cudnn.unlogged():
                    gpu.timed(execute)
                second, second_checksum = workbench.inspect(workspace, notes)
                check = replace(check if check.damaged else second, varies=checksum != second_checksum)
            result["check"] = asdict(check)
            if check.strays:
                return result  # further runs could damage the inputs unseen
        if self._timed:
            with self._machine.cudnn.unlogged():
                times = []
                for _ in range(_TIMED_RUNS):
                    if not workbench.unchecked:
                        workbench.occupy(workspace)
                    times.append(gpu.timed(execute))
                result["time_ms"] = min(times)
        return result
