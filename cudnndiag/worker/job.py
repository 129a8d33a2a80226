"""Runs one problem through one API, and reports each attempt as it happens."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from functools import partial

from cudnndiag.core.cudnn.status import SUCCESS, is_kind
from cudnndiag.core.protocol import CONVERSION, Event, Measured, RawOutcome, Run
from cudnndiag.core.results.evidence import ENGINE_SEARCH, Shortage
from cudnndiag.worker import conversion
from cudnndiag.worker.device import Device, DeviceError, OutOfMemoryError
from cudnndiag.worker.library import RefusalError
from cudnndiag.worker.plan import Offer, Planner
from cudnndiag.worker.task import Machine, ShortageError, Step, Task
from cudnndiag.worker.verify.arguments import Scan
from cudnndiag.worker.verify.bench import GUARD, Bench, Buffer

_OCCUPYING_SCANS = 8
_MOST_WARM_UPS = 5
_WARM_UP_MS = 3.0
_FEWEST_SAMPLES = 2
_SAMPLING_MS = 100.0  # a long execution varies little, so a few samples do
_HOPELESS = 1.5  # times the best of a survey so far
_TOO_LONG_TO_REPEAT_MS = 1000.0
_TIMED_RUNS = 3


def time_once(gpu: Device, bench: Bench, workspace: Buffer, execute: Callable[[], None]) -> float:
    """The device first gets a fraction of a millisecond of other work, so that the host's time is left out."""
    if not bench.kernels.missing:
        # Whatever the scan has to report goes into the guard zone itself.
        scan = Scan(workspace.base, workspace.base, 0, GUARD, workspace.poison, 0)
        for _ in range(_OCCUPYING_SCANS):
            bench.kernels.launch("scan_poison", 1, scan)
    return gpu.timed(execute)


class Stopwatch:
    """For one request. A survey only looks for what is worth timing well, so it drops slow engines early."""

    def __init__(self, samples: int, survey_seconds: float | None) -> None:
        self._samples, self._seconds, self._best = samples, survey_seconds or 0.0, math.inf
        self.surveys = survey_seconds is not None

    def survey(self, offers: Iterable[Offer]) -> Iterator[tuple[int, Offer]]:
        """Each with its rank. Every engine comes once before any comes with other knobs, in case the time runs out.

        Engines that must be compiled come last, since each takes about a second.
        """
        seen: Counter[int] = Counter()
        ordered = []
        for rank, offer in enumerate({(offer.id, offer.knobs): offer for offer in offers}.values()):
            ordered.append(("RUNTIME_COMPILATION" in offer.notes, seen[offer.id], rank, offer))
            seen[offer.id] += 1
        deadline = time.monotonic() + self._seconds
        for _, _, rank, offer in sorted(ordered):
            if time.monotonic() > deadline:
                return
            yield rank, offer

    def sample(self, once: Callable[[], float]) -> list[float]:
        first = once()  # it loads the kernels
        if self.surveys and first > _TOO_LONG_TO_REPEAT_MS and self._best < math.inf:
            return [first]
        if not self.surveys:
            warmed = first
            for _ in range(_MOST_WARM_UPS):
                if warmed < _WARM_UP_MS:
                    warmed += once()
        times = [once()]
        while len(times) < self._samples and self._is_worth_more(times):
            times.append(once())
        self._best = min(self._best, *times)
        return times

    def _is_worth_more(self, times: list[float]) -> bool:
        if self.surveys:
            return min(times) < _HOPELESS * self._best and sum(times) < _SAMPLING_MS
        return len(times) < _FEWEST_SAMPLES or sum(times) < _SAMPLING_MS


class RuinedError(Exception):
    """The context may be of no further use, so the process must end."""


class _NothingFitsError(Exception):
    """The tensors do not fit, so no other algorithm is worth trying."""


class Job:
    """Emits `begin` before an attempt and `attempt` after it, so that the parent knows whom to blame for a crash."""

    def __init__(self, machine: Machine, task_type: type[Task], request: Run, emit: Callable[[Event], None]) -> None:
        self._machine, self._request, self._emit = machine, request, emit
        self._cleanup = ExitStack()
        self._task = task_type(machine, request["problem"], request["api"], self._cleanup)
        self._problem = self._task.problem
        self._settled = set(request.get("skip", ()))
        self._bench: Bench | None = None
        samples = request.get("samples")
        self._stopwatch = Stopwatch(samples, request.get("survey_seconds")) if samples else None

    def run(self) -> None:
        with self._cleanup, suppress(_NothingFitsError):
            if not self._request["traced"]:
                self._cleanup.enter_context(self._machine.cudnn.unlogged())
            self._attempt({}, self._search)

    def _attempt(self, identity: Measured, work: Callable[[], Measured | None]) -> RawOutcome | None:
        self._machine.cudnn.last_error()  # what is left there belongs to earlier calls
        self._emit({"event": "begin", "attempt": identity})
        try:
            result = work()
        except RefusalError as refusal:
            result = {"outcome": "refused", "call": refusal.call, "status": refusal.status, "reason": refusal.reason}
            if is_kind(refusal.status, "EXECUTION_FAILED") or self._context_is_ruined():
                result["outcome"] = "crashed"
        except ShortageError as error:
            result = {"outcome": "refused", "shortage": error.shortage}
        except DeviceError as error:
            result = {"outcome": "crashed", "reason": f"the GPU reported {error}"}
        if result is None:
            return None
        self._emit({"event": "attempt", "attempt": identity | result})
        if result["outcome"] == "crashed":
            raise RuinedError
        return result["outcome"]

    def _context_is_ruined(self) -> bool:
        try:
            if self._machine.gpu:
                self._machine.gpu.synchronize()
        except DeviceError:
            return True
        return False

    def _search(self) -> Measured | None:
        """Its own result is for what befalls the problem as a whole."""
        machine, every, resumed = self._machine, self._request["every"], "skip" in self._request
        planner = self._planner()
        if machine.gpu is None:
            if self._problem.bytes > machine.memory:
                raise ShortageError(Shortage("tensors", self._problem.bytes, machine.memory))
            if planner.needs_gpu:
                return {"outcome": "accepted"}
        elif not resumed and not self._stopwatch:
            for step in self._task.steps():
                if self._attempt({"step": step.name}, partial(self._take, machine.gpu, step)) != "ran":
                    return None
        tried = False
        for offer, more in self._to_try(planner.offers(every)):
            tried = True
            identity: Measured = {"id": offer.id, "knobs": offer.knobs, "notes": offer.notes}
            identity |= more
            ran = self._attempt(identity, partial(self._try, offer)) in ("ran", "built")
            # Where one framework would go on to the next engine, others would not, so both are tried.
            if ran and not every and not offer.blocked:
                break
            self._emit({"event": "begin", "attempt": {}})
        if tried or resumed:
            return None
        return {"outcome": "refused", "call": ENGINE_SEARCH, "reason": machine.cudnn.last_error(), "no_engine": True}

    def _planner(self) -> Planner:
        gpu = self._machine.gpu
        if gpu and self._request["api"] == CONVERSION:
            return conversion.ConversionPlanner(gpu.kernels(conversion.SOURCE), self._task.relayouts())
        return self._task.planner()

    def _to_try(self, offers: Iterator[Offer]) -> Iterator[tuple[Offer, Measured]]:
        if self._stopwatch and self._stopwatch.surveys:
            skipped = self._request.get("skip", ())
            usable = (offer for offer in offers if offer.id not in skipped and not offer.last_resort)
            return ((offer, {"rank": rank}) for rank, offer in self._stopwatch.survey(usable))
        return ((offer, {}) for offer in offers if offer.id not in self._settled)

    def _try(self, offer: Offer) -> Measured:
        if offer.excluded:
            return {"outcome": "skipped", "reason": offer.excluded}
        plan, gpu = offer.build(), self._machine.gpu
        size = self._task.workspace_for(plan)
        if gpu is None:
            if plan.workspace > (room := self._machine.room_beside(self._problem.bytes)):
                raise ShortageError(Shortage("workspace", plan.workspace, room))
            self._settled.add(offer.id)
            return {"outcome": "built", "workspace": plan.workspace}
        self._emit({"event": "planned", "attempt": {"workspace": plan.workspace}})
        if self._bench is None:
            self._bench = self._set_up(gpu, self._task.bench, self._cleanup)
        with ExitStack() as cleanup:
            try:
                workspace = Buffer(gpu, cleanup, size)
            except OutOfMemoryError:
                raise ShortageError(Shortage("workspace", size, gpu.free_memory())) from None
            self._settled.add(offer.id)
            execute = partial(plan.execute, self._bench.pointers, workspace.address, workspace.size)
            return self._measure(gpu, self._bench, workspace, offer.notes, execute)

    def _set_up(self, gpu: Device, make: Callable[[Device, ExitStack], Bench], cleanup: ExitStack) -> Bench:
        try:
            with ExitStack() as so_far:
                bench = make(gpu, so_far)
                cleanup.push(so_far.pop_all())
        except OutOfMemoryError:
            shortage = Shortage("tensors", self._problem.bytes, gpu.free_memory())
            refusal: Measured = {"id": None, "knobs": (), "outcome": "refused", "shortage": shortage}
            self._emit({"event": "attempt", "attempt": refusal})
            raise _NothingFitsError from None
        bench.prepare()
        return bench

    def _take(self, gpu: Device, step: Step) -> Measured:
        with ExitStack() as cleanup:
            bench = self._set_up(gpu, step.bench, cleanup)
            return self._measure(gpu, bench, Buffer(gpu, cleanup, 0), (), partial(step.execute, bench.pointers))

    def _measure(
        self, gpu: Device, bench: Bench, workspace: Buffer, notes: tuple[str, ...], execute: Callable[[], None]
    ) -> Measured:
        result: Measured = {"outcome": "ran", "status": SUCCESS, "unchecked": bench.unchecked}
        if bench.kernels.missing:
            result["lacks_kernels"] = True
        bench.arm(workspace)
        if self._stopwatch:
            return result | {"times_ms": self._stopwatch.sample(partial(time_once, gpu, bench, workspace, execute))}
        gpu.timed(execute)
        if not bench.unchecked:
            check, checksum = bench.inspect(workspace, notes)
            if bench.reference_is_kept or check.damaged:
                bench.arm(workspace)
                with self._machine.cudnn.unlogged():
                    gpu.timed(execute)
                second, second_checksum = bench.inspect(workspace, notes)
                check = replace(check if check.damaged else second, varies=checksum != second_checksum)
            result["check"] = asdict(check)
            if check.strays:
                return result  # further runs could damage the inputs unseen
        if self._request["timed"]:
            with self._machine.cudnn.unlogged():
                result["time_ms"] = min(time_once(gpu, bench, workspace, execute) for _ in range(_TIMED_RUNS))
        return result
