"""A convolution through one API, with its bias."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from cudnndiag.ops.conv.blocks import pytorch_blocks
from cudnndiag.ops.conv.conv import RESULTS, Conv
from cudnndiag.ops.conv.device.graph_api import graph_planner
from cudnndiag.ops.conv.device.legacy_api import BiasCalls, LegacyPlanner
from cudnndiag.ops.conv.device.workbench import Workbench
from cudnndiag.ops.conv.exactness import bias_gradient_as_conv
from cudnndiag.worker.buffers import Buffer
from cudnndiag.worker.conversion import Relayout
from cudnndiag.worker.launches import Device
from cudnndiag.worker.plan import Offer, Plan, Planner, Pointers
from cudnndiag.worker.task import Bench, Machine, Step, Task


class ConvTask(Task):
    problem: Conv

    def __init__(self, machine: Machine, message: dict[str, Any], api: str, cleanup: ExitStack) -> None:
        self.problem = Conv.from_message(message).lifted()
        self._machine, self._api, self._cleanup = machine, api, cleanup
        self._bias: BiasCalls | None = None

    def planner(self) -> Planner:
        cudnn, conv = self._machine.cudnn, self.problem
        planner: Planner = (
            LegacyPlanner(cudnn, conv, self._cleanup)
            if self._api == "legacy"
            else graph_planner(cudnn, conv, self._cleanup, self._machine.described)
        )
        if conv.bias and not conv.activation:
            self._bias = BiasCalls(cudnn, conv, self._cleanup)
        return planner

    def bench(self, gpu: Device, cleanup: ExitStack) -> Bench:
        return Workbench(gpu, self.problem, cleanup)

    def steps(self) -> Iterator[Step]:
        bias, conv = self._bias, self.problem
        if bias and conv.pass_ == "wgrad" and conv.well_formed:
            yield Step(
                "bias-gradient",
                lambda gpu, cleanup: Workbench(gpu, bias_gradient_as_conv(conv), cleanup, x_is_ones=True),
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

    def execute(self, plan: Plan, pointers: Pointers, workspace: Buffer) -> None:
        super().execute(plan, pointers, workspace)
        if self._bias and self.problem.pass_ != "wgrad":
            self._bias.add(pointers["bias"], pointers[RESULTS[self.problem.pass_]])

    def exclusion(self, offer: Offer) -> str | None:
        needs_fma = self.problem.math == "fma" and "TENSOR_CORE" in offer.notes
        return super().exclusion(offer) or ("it uses tensor cores, which FMA math rules out" if needs_fma else None)

    def is_last_resort(self, offer: Offer) -> bool:
        """Frameworks pass over engines that round f32 inputs to f16, unless conversion was allowed."""
        return "DOWN_CONVERT_INPUTS" in offer.notes and self.problem.math != "allow-conversion"

    def is_blocked(self, offer: Offer) -> bool:
        machine = self._machine
        return self._api == "graph" and pytorch_blocks(self.problem, offer.id, machine.cudnn.version, machine.sm)
