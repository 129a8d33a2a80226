"""Measures the largest value of tensors on their own device, and reads many such measures with one wait."""

from __future__ import annotations

import atexit
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from .kernels import is_capturing
from .steps import Steps

_MOST_WAITING = 8192
# What is held for a closer look would otherwise be freed, so it may take only a share of the memory that is unused.
_SHARE_OF_FREE_MEMORY, _MOST_BYTES_ON_A_GPU, _MOST_BYTES_ON_THE_HOST = 1 / 8, 8 << 30, 256 << 20
_SECONDS_BETWEEN_LOOKS_AT_MEMORY = 1.0
_NONE_YET = None, None, None


FORWARD, LOSS, BACKWARD, UPDATE = range(4)


class Moment(NamedTuple):
    """Ranks that run one program count alike, so this orders their events where their clocks cannot."""

    step: int
    phase: int
    position: int  # within the phase, or within one call of a model


Reader = Callable[[list[float], Moment], None]


def highest(peaks: Sequence[float]) -> float:
    """NaN if there is one, which `max` does not promise."""
    return math.nan if math.isnan(sum(peaks)) else max(peaks, default=0.0)


def _stamp(tensor: Any) -> tuple[int, int]:
    return -1 if tensor.is_inference() else tensor._version, tensor.data_ptr()


class Held:
    """Tensors that are kept until their measures are read. The program may change or free them meanwhile."""

    def __init__(self, tensors: dict[Any, Any], are_all: bool = True) -> None:
        """`are_all` is False where there may be more, in an object that could not be looked into."""
        self.tensors, self.are_all = tensors, are_all
        self.stamps = list(map(_stamp, tensors.values()))

    @classmethod
    def since(cls, tensors: dict[Any, Any], versions: Sequence[int]) -> Held:
        """Of tensors that had these versions when they were seen."""
        held = cls(tensors)
        held.stamps = [(version, address) for version, (_, address) in zip(versions, held.stamps)]
        return held

    def unchanged(self) -> dict[Any, Any]:
        pairs = zip(self.tensors.items(), self.stamps)
        return {name: tensor for (name, tensor), stamp in pairs if _has(tensor, stamp)}

    @property
    def is_whole(self) -> bool:
        return all(map(_has, self.tensors.values(), self.stamps))


def _has(tensor: Any, stamp: tuple[int, int]) -> bool:
    try:
        return _stamp(tensor) == stamp
    except RuntimeError:  # a compiled CUDA graph has run again, and taken its memory back
        return False


class Peaks:
    def __init__(self, torch: Any, steps: Steps, on_fault: Callable[[Exception], None]) -> None:
        self._torch, self._steps, self._on_fault = torch, steps, on_fault
        self._plain = (torch.Tensor, torch.nn.Parameter)
        self._floats = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
        self._lock = threading.RLock()
        self._waiting: list[tuple[list[Any], Reader, Moment]] = []
        self._unmeasured: dict[int, Any] = {}  # by `id`. Each stands in `_waiting` in the place of its measure
        self._streams: dict[tuple[int, int], Any] = {}
        self._held: set[int] = set()
        self._held_bytes, self._room, self._room_until = 0, _MOST_BYTES_ON_THE_HOST, 0.0
        self._moment = Moment(0, FORWARD, 0)
        self._last: tuple[Any, Any, Any] = _NONE_YET  # the last tensor to be measured, its stamp and its measure
        self._process = 0
        self._inherited: list[object] = []
        self.after_reading: Callable[[bool], None] = lambda is_last: None
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)

    def is_measurable(self, tensor: Any) -> bool:
        return bool(
            type(tensor) in self._plain
            and tensor.dtype in self._floats
            and (tensor.is_cuda or tensor.is_cpu)
            and tensor.layout is self._torch.strided
            and not tensor.is_nested
            and tensor.numel()
            and tensor.untyped_storage().nbytes()  # FSDP frees a parameter's memory, and leaves its sizes
        )

    def measure(self, tensors: list[Any]) -> list[Any]:
        """The largest size in each, or NaN. That copies nothing, whatever the strides."""
        if len(tensors) != 1:
            return list(self._torch._foreach_norm([each.detach() for each in tensors], math.inf)) if tensors else []
        # A layer's result is often also that of its module, and of the modules around that.
        tensor, (last, stamp, measure) = tensors[0], self._last
        if tensor is not last or tensor.is_inference() or _stamp(tensor) != stamp:
            measure = self._torch.linalg.vector_norm(tensor.detach(), math.inf)
            self._last = tensor, _stamp(tensor), measure
        return [measure]

    def add(self, phase: int, measures: list[Any], reader: Reader, *held: Held) -> None:
        """`reader` gets their values later. Readers are called in the order in which they came."""
        with self._lock:
            for device in {each.get_device() for each in measures}:
                self._note_stream(device)
            self._wait(phase, measures, reader, [tensor for each in held for tensor in each.tensors.values()])

    def add_later(self, phase: int, tensors: list[Any], source: Any, reader: Reader, at_once: bool) -> None:
        """As `add`, but all such tensors are measured together when they are read, which costs far less.

        `source` is held for them. Those that the program is going to change must be measured `at_once`.
        """
        with self._lock:
            self._note_stream(tensors[0].get_device())
            if not at_once:
                for each in tensors:
                    self._unmeasured[id(each)] = each
            self._wait(phase, self.measure(tensors) if at_once else tensors, reader, (source, *tensors))

    def _wait(self, phase: int, measures: list[Any], reader: Reader, held: Iterable[Any]) -> None:
        step, (last_step, last_phase, position) = self._steps.count, self._moment
        self._moment = Moment(step, phase, position + 1 if step == last_step and phase == last_phase else 0)
        self._waiting.append((measures, reader, self._moment))
        for tensor in held:
            if (address := tensor.data_ptr()) not in self._held:
                self._held.add(address)
                self._held_bytes += tensor.nbytes
        if not self._process:
            self._read_at_the_end()
        if self._held_bytes > self._room or len(self._waiting) > _MOST_WAITING:
            self._room_until = 0.0
            self.read()

    def end_call_of_model(self) -> None:
        """One rank may make more of them than the others, as when it alone validates."""
        self._moment = self._moment._replace(position=-1)

    def _note_stream(self, device: int) -> None:
        if device >= 0 and (key := (device, self._torch._C._cuda_getCurrentRawStream(device))) not in self._streams:
            self._streams[key] = self._torch.cuda.current_stream(device)

    def read(self, is_last: bool = False) -> None:
        if is_capturing(self._torch):
            return
        with self._lock, self._torch.no_grad():
            waiting, self._waiting, self._held, self._held_bytes = self._waiting, [], set(), 0
            self._last = _NONE_YET
            values = self._values({id(each): each for measures, _, _ in waiting for each in measures})
            for measures, reader, moment in waiting:
                own = [values[id(each)] for each in measures]
                try:
                    reader(own, moment)
                except Exception as error:
                    self._on_fault(error)
            self.after_reading(is_last)

    def _values(self, measures: dict[int, Any]) -> dict[int, float]:
        streams, unmeasured, self._streams, self._unmeasured = self._streams, self._unmeasured, {}, {}
        # Not the whole device, where a transfer may be waiting for what this rank has yet to send.
        for stream in streams.values():
            stream.synchronize()
        if streams and time.monotonic() > self._room_until:
            free = min(self._free_memory(device) for device, _ in streams)
            self._room = min(int(free * _SHARE_OF_FREE_MEMORY), _MOST_BYTES_ON_A_GPU)
            self._room_until = time.monotonic() + _SECONDS_BETWEEN_LOOKS_AT_MEMORY
        alike: dict[tuple[int, Any, bool], list[Any]] = {}
        for key, each in measures.items():
            if key not in unmeasured or self.is_measurable(each):
                alike.setdefault((each.get_device(), each.dtype, key in unmeasured), []).append(each)
        values = dict.fromkeys(measures, 0.0)
        for (_, _, is_unmeasured), group in alike.items():
            measured = self._torch._foreach_norm(group, math.inf) if is_unmeasured else group
            values.update(zip(map(id, group), self._torch.stack(measured).tolist()))
        return values

    def _free_memory(self, device: int) -> float:
        cuda = self._torch.cuda
        free, total = cuda.mem_get_info(device)
        share = cuda.get_per_process_memory_fraction(device) if hasattr(cuda, "get_per_process_memory_fraction") else 1
        return float(min(free, share * total - cuda.memory_reserved(device)))

    def _read_at_the_end(self) -> None:
        from multiprocessing.util import Finalize  # whose children end without `atexit`

        self._process = os.getpid()
        atexit.register(self._read_last)
        Finalize(None, self._read_last, exitpriority=0)

    def _read_last(self) -> None:
        try:
            if self._process == os.getpid():
                self.read(is_last=True)
        except Exception as error:
            self._on_fault(error)

    def _forget(self) -> None:
        """A forked child may neither read nor free what its parent has on a GPU."""
        self._inherited.append((self._waiting, self._streams, self._last))
        self._last, self._unmeasured = _NONE_YET, {}
        self._lock, self._waiting, self._streams = threading.RLock(), [], {}
        self._held, self._held_bytes, self._room, self._process = set(), 0, _MOST_BYTES_ON_THE_HOST, 0
