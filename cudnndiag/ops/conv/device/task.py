"""A convolution through one API, with its bias."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from cudnndiag.core.results.evidence import Shortage
from cudnndiag.graph.graph import GraphWithRoles
from cudnndiag.ops.conv.blocks import pytorch_blocks
from cudnndiag.ops.conv.conv import RESULTS, Conv
from cudnndiag.ops.conv.device.bench import ConvBench
from cudnndiag.ops.conv.device.legacy_api import BiasCalls, LegacyPlanner
from cudnndiag.ops.conv.exactness import bias_gradient_as_conv
from cudnndiag.ops.conv.graphs import graph_of
from cudnndiag.worker.conversion import Relayout
from cudnndiag.worker.device import Device
from cudnndiag.worker.plan import Offer, Plan, Planner, Pointers
from cudnndiag.worker.task import ShortageError, Step, Task
from cudnndiag.worker.verify.bench import Bench


class ConvTask(Task):
    problem: Conv
    bias_calls: BiasCalls | None = None  # for a bias that is not fused

    def read(self, message: dict[str, Any]) -> Conv:
        return Conv.from_message(message).lifted()

    def graph(self) -> GraphWithRoles:
        return graph_of(self.problem)

    def bench(self, gpu: Device, cleanup: ExitStack) -> Bench:
        return ConvBench(gpu, self.problem, cleanup)

    def planner(self) -> Planner:
        cudnn, conv = self.machine.cudnn, self.problem
        planner = LegacyPlanner(cudnn, conv, self.cleanup) if self.api == "legacy" else super().planner()
        if conv.bias and not conv.activation:
            self.bias_calls = BiasCalls(cudnn, conv, self.cleanup)
        return _FrameworkPlanner(self, planner)

    def workspace_for(self, plan: Plan) -> int:
        needed, passed = super().workspace_for(plan), self.problem.workspace
        if passed is None:
            return needed
        # The graph API takes no size, so it would write past the end. The legacy API is left to notice.
        if needed > passed and self.api == "graph":
            raise ShortageError(Shortage("passed", needed, passed))
        return passed

    def steps(self) -> Iterator[Step]:
        bias, conv = self.bias_calls, self.problem
        if bias and conv.pass_ == "wgrad" and conv.well_formed:
            yield Step(
                "bias-gradient",
                lambda gpu, cleanup: ConvBench(gpu, bias_gradient_as_conv(conv), cleanup, x_is_ones=True),
                lambda pointers: bias.gradient(pointers["y"], pointers["w"]),
            )

    def relayouts(self) -> list[Relayout]:
        relayouts = []
        for name, layout in (("x", self.problem.layout), ("y", self.problem.y_layout)):
            tensor = self.problem.tensor(name)
            batch, channels, pixels = tensor.shape[0], tensor.shape[1], math.prod(tensor.shape[2:])
            stored = (batch, pixels, channels, 1) if layout == "nhwc" else (batch, channels, pixels, 1)
            relayouts.append(Relayout(name, tensor, stored))
        return relayouts


class _FrameworkPlanner:
    """An API's offers as frameworks use them: some are passed over, and the bias is added after each."""

    def __init__(self, task: ConvTask, planner: Planner) -> None:
        self._task, self._conv, self._planner = task, task.problem, planner
        self.needs_gpu = planner.needs_gpu

    def offers(self, every: bool) -> Iterator[Offer]:
        last_resorts = []
        for offer in map(self._amended, self._planner.offers(every)):
            if offer.last_resort:
                last_resorts.append(offer)
            else:
                yield offer
        yield from last_resorts

    def _amended(self, offer: Offer) -> Offer:
        conv, machine = self._conv, self._task.machine
        return offer._replace(
            build=partial(self._build, offer),
            excluded=self._exclusion(offer),
            # Frameworks pass over engines that round f32 inputs to f16, unless conversion was allowed.
            last_resort="DOWN_CONVERT_INPUTS" in offer.notes and conv.math != "allow-conversion",
            blocked=self._task.api == "graph" and pytorch_blocks(conv, offer.id, machine.cudnn.version, machine.sm),
        )

    def _exclusion(self, offer: Offer) -> str | None:
        if self._conv.deterministic and "NONDETERMINISTIC" in offer.notes:
            return "it is not deterministic"
        if self._conv.math == "fma" and "TENSOR_CORE" in offer.notes:
            return "it uses tensor cores, which FMA math rules out"
        return None

    def _build(self, offer: Offer) -> Plan:
        plan, bias = offer.build(), self._task.bias_calls
        if bias is None or self._conv.pass_ == "wgrad":
            return plan

        def execute(pointers: Pointers, workspace: int, workspace_size: int) -> None:
            plan.execute(pointers, workspace, workspace_size)
            bias.add(pointers["bias"], pointers[RESULTS[self._conv.pass_]])

        return Plan(plan.workspace, execute)


TASK = ConvTask
