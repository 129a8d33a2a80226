"""Chooses, builds and runs the engines of any graph, on the real GPU or for a described one."""

from collections.abc import Iterator
from contextlib import ExitStack
from ctypes import c_void_p
from functools import partial

from cudnndiag.core.cudnn.engine_names import knob_name, knob_number
from cudnndiag.core.subjects import Knobs
from cudnndiag.graph.graph import GraphWithRoles
from cudnndiag.worker.backend import Backend, Values, descriptors, int64s
from cudnndiag.worker.constants import Attr, Behavior, Heuristics, Kind, Note, Type
from cudnndiag.worker.lowering import lower
from cudnndiag.worker.plan import Offer, Plan, Pointers

_MOST_KNOBS = 12
_MOST_NOTES = 32
_UNSET = -1


class EnginePlanner:
    """Its plans take a pointer for each of the graph's `arguments`."""

    def __init__(self, backend: Backend, graph: GraphWithRoles, device: c_void_p | None = None) -> None:
        """`device` describes a GPU that is not there. Raises `RefusalError`."""
        self._backend, self._cudnn, self._device = backend, backend.cudnn, device
        self._pinned_engine, self._pinned_knobs = graph.graph.engine, graph.graph.knobs
        self._uids = {name: tensor.uid for name, tensor in graph.arguments.items()}
        self._operations = lower(backend, graph)
        self.needs_gpu = device is None

    def _on_device(self, by_description: Attr | None, by_handle: Attr | None) -> dict[Attr, Values]:
        if self._device is not None:
            return {by_description: descriptors(self._device)} if by_description else {}
        return {by_handle: (Type.HANDLE, [self._cudnn.handle])} if by_handle else {}

    def offers(self, every: bool) -> Iterator[Offer]:
        graph = self._backend.make(
            Kind.OPERATIONGRAPH_DESCRIPTOR,
            {Attr.OPERATIONGRAPH_OPS: descriptors(*self._operations)}
            | self._on_device(None, Attr.OPERATIONGRAPH_HANDLE),
        )
        pinned = self._pinned_engine
        if not self._pinned_knobs:
            for offer in self._ranked(graph, all_at_once=every or pinned is not None):
                if pinned is None or offer.id == pinned:
                    yield offer
        if pinned is not None:
            yield self._configured(graph, pinned, self._pinned_knobs)

    def _ranked(self, graph: c_void_p, all_at_once: bool) -> Iterator[Offer]:
        backend = self._backend
        for mode in (Heuristics.A, Heuristics.FALLBACK):
            heuristics = backend.make(
                Kind.ENGINEHEUR_DESCRIPTOR,
                {Attr.ENGINEHEUR_OPERATION_GRAPH: descriptors(graph), Attr.ENGINEHEUR_MODE: (Type.HEUR_MODE, [mode])}
                | self._on_device(Attr.ENGINEHEUR_DEVICEPROP, None),
            )
            for config in self._results(heuristics, all_at_once):
                (engine,) = backend.children(config, Attr.ENGINECFG_ENGINE, Kind.ENGINE_DESCRIPTOR, 1)
                (number,) = backend.values(engine, Attr.ENGINE_GLOBAL_INDEX, Type.INT64)
                yield Offer(number, self._knobs(config), self._notes(engine), partial(self._build, config))

    def _results(self, heuristics: c_void_p, all_at_once: bool) -> Iterator[c_void_p]:
        """cuDNN checks each result that it hands out, and the first one usually serves."""
        results = partial(self._backend.children, heuristics, Attr.ENGINEHEUR_RESULTS, Kind.ENGINECFG_DESCRIPTOR)
        if not all_at_once:
            yield from results(1)
        yield from results(self._backend.count(heuristics, Attr.ENGINEHEUR_RESULTS, Type.BACKEND_DESCRIPTOR))

    def _configured(self, graph: c_void_p, number: int, knobs: Knobs) -> Offer:
        backend = self._backend
        engine = backend.make(
            Kind.ENGINE_DESCRIPTOR,
            {Attr.ENGINE_OPERATION_GRAPH: descriptors(graph), Attr.ENGINE_GLOBAL_INDEX: int64s(number)}
            | self._on_device(Attr.ENGINE_DEVICEPROP, None),
        )

        def build() -> Plan:
            choices = [
                backend.make(
                    Kind.KNOB_CHOICE_DESCRIPTOR,
                    {
                        Attr.KNOB_CHOICE_KNOB_TYPE: (Type.KNOB_TYPE, [knob_number(name)]),
                        Attr.KNOB_CHOICE_KNOB_VALUE: int64s(value),
                    },
                )
                for name, value in knobs
            ]
            attributes = {Attr.ENGINECFG_ENGINE: descriptors(engine)}
            if choices:
                attributes[Attr.ENGINECFG_KNOB_CHOICES] = descriptors(*choices)
            return self._build(backend.make(Kind.ENGINECFG_DESCRIPTOR, attributes))

        return Offer(number, knobs, self._notes(engine), build)

    def _knobs(self, config: c_void_p) -> Knobs:
        with ExitStack() as cleanup:
            backend = Backend(self._cudnn, cleanup)
            chosen = sorted(
                (
                    backend.values(choice, Attr.KNOB_CHOICE_KNOB_TYPE, Type.KNOB_TYPE)[0],
                    backend.values(choice, Attr.KNOB_CHOICE_KNOB_VALUE, Type.INT64)[0],
                )
                for choice in backend.children(
                    config, Attr.ENGINECFG_KNOB_CHOICES, Kind.KNOB_CHOICE_DESCRIPTOR, _MOST_KNOBS
                )
            )
        return tuple((knob_name(number), value) for number, value in chosen if value != _UNSET)

    def _notes(self, engine: c_void_p) -> tuple[str, ...]:
        numerical = self._backend.values(engine, Attr.ENGINE_NUMERICAL_NOTE, Type.NUMERICAL_NOTE, _MOST_NOTES)
        behavior = self._backend.values(engine, Attr.ENGINE_BEHAVIOR_NOTE, Type.BEHAVIOR_NOTE, _MOST_NOTES)
        return (
            *(note.name for note in Note if note in numerical),
            *(note.name for note in Behavior if note in behavior),
        )

    def _build(self, config: c_void_p) -> Plan:
        plan = self._backend.make(
            Kind.EXECUTION_PLAN_DESCRIPTOR,
            {Attr.EXECUTION_PLAN_ENGINE_CONFIG: descriptors(config)}
            | self._on_device(Attr.EXECUTION_PLAN_DEVICEPROP, Attr.EXECUTION_PLAN_HANDLE),
        )
        (workspace,) = self._backend.values(plan, Attr.EXECUTION_PLAN_WORKSPACE_SIZE, Type.INT64)
        return Plan(workspace, partial(self._execute, plan))

    def _execute(self, plan: c_void_p, pointers: Pointers, workspace: int, workspace_size: int) -> None:
        with ExitStack() as cleanup:
            pack = Backend(self._cudnn, cleanup).make(
                Kind.VARIANT_PACK_DESCRIPTOR,
                {
                    Attr.VARIANT_PACK_UNIQUE_IDS: int64s(*self._uids.values()),
                    Attr.VARIANT_PACK_DATA_POINTERS: (Type.VOID_PTR, [pointers[name] for name in self._uids]),
                    Attr.VARIANT_PACK_WORKSPACE: (Type.VOID_PTR, [workspace]),
                },
            )
            self._cudnn.call("cudnnBackendExecute", self._cudnn.handle, plan, pack)
