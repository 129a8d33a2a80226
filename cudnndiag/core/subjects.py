"""What a case is about. Every subject is frozen and hashable, so that it can be a key."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple, TypeVar, cast

from cudnndiag.core.errors import InputError
from cudnndiag.core.tensor import Tensor

Knobs = tuple[tuple[str, int], ...]
_Subject = TypeVar("_Subject", bound="Subject")
_Self = TypeVar("_Self", bound="Problem")


class Subject:
    kind: ClassVar[str]  # the name of its operation in `ops/registry.py`
    pass_: str | None
    has_alternatives: ClassVar[bool] = True  # programs try several ways to run it, and expect refusals

    @property
    def has_sizes(self) -> bool:
        """Whether the text gave enough to tell it from another of its kind."""
        return True

    @property
    def is_blank(self) -> bool:
        """Whether nothing at all is known of it, so that a report does not list it."""
        return False

    @property
    def layer(self) -> Hashable:
        """What a logged pass and a layer that the hook saw have in common if they are the same. None if unknown."""
        return None

    def identity(self: _Subject) -> _Subject:
        """Without the choices of how to run it. Equal identities share an entry in a report."""
        return self

    def passes(self, assumed: Collection[str] = ()) -> list["Problem"]:
        """What to run for it: nothing where too little is known, and every pass where a text did not give one."""
        return []

    def includes(self, part: "Subject") -> bool:
        """Whether a refused descriptor, or a message without sizes, can be about this logged subject."""
        return False

    def as_in_the_program(self, marks: Collection[Hashable], layers: Sequence["Subject"]) -> "Subject":
        """With what its reader's marks on other calls add to it, and in the terms of the layers that made it."""
        return self


@dataclass(frozen=True)
class Unknown(Subject):
    """The subject of a failure that no operation claims."""

    kind: ClassVar[str] = ""
    pass_: None = None

    @property
    def has_sizes(self) -> bool:
        return False

    @property
    def is_blank(self) -> bool:
        return True


class ApiTerms(NamedTuple):
    """What a caller of one of cuDNN's APIs does to choose how an operation runs."""

    way: str = "engine"
    heuristics: str = "take the first result of the heuristics that builds"
    workspace_query: str = "CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE"


class Problem(Subject):
    """A subject that is described in full, so that it can be run. The defaults suit the graph API.

    Each subclass is a frozen dataclass with at least the fields `engine` and `knobs`.
    """

    needs_nvrtc: ClassVar[bool] = False  # all of its engines are compiled at run time

    engine: int | None
    knobs: Knobs
    api: str = "graph"
    deterministic: bool = False
    workspace: int | None = None  # what the caller passes
    workspace_limit: int | None = None
    layer_name: str | None = None  # no field: two layers of one shape are the same problem, whatever their names

    @property
    def apis(self) -> tuple[str, ...]:
        return (self.api,)

    @property
    def framework_api(self) -> str:
        """Of its APIs, the one that today's frameworks use."""
        return "graph" if "graph" in self.apis else self.apis[0]

    @property
    def pinned(self) -> int | None:
        """The engine or algorithm that must run it."""
        return self.engine

    @property
    def api_terms(self) -> ApiTerms:
        return ApiTerms()

    @property
    def how_to_pin(self) -> str:
        """What a caller of cuDNN does to get the pinned engine or algorithm."""
        return f"take the heuristics' result whose CUDNN_ATTR_ENGINE_GLOBAL_INDEX is {self.pinned}"

    @property
    def builds_slowly(self) -> bool:
        """Whether cuDNN is likely to compile an engine for it, so that several workers should start with it."""
        return self.needs_nvrtc

    @property
    def well_formed(self) -> bool:
        """Whether its sizes define a result."""
        return True

    @property
    def bytes(self) -> int:
        """What its tensors take on the device."""
        raise NotImplementedError

    @property
    def result_name(self) -> str:
        return "result"

    @property
    def why_all_zeros(self) -> str:
        """Why its right result can be too close to zero for a comparison to prove anything."""
        return "the right result is nearly all zeros"

    def passes(self, assumed: Collection[str] = ()) -> list["Problem"]:
        return [self]

    def without_pass(self: _Self) -> _Self:
        """What the passes of one layer have in common."""
        return self

    def timed_part(self: _Self) -> _Self:
        """Without what frameworks do with kernels of their own."""
        return self

    def but(self: _Self, **changes: Any) -> _Self:
        changed: Any = self
        return cast(_Self, replace(changed, **changes))

    def named(self: _Self, name: str | None) -> _Self:
        copy = self.but()
        object.__setattr__(copy, "layer_name", name)
        return copy

    def unpinned(self: _Self) -> _Self:
        return self.but(engine=None, knobs=())

    def through(self: _Self, api: str, number: int | None = None, knobs: Knobs = ()) -> _Self:
        """The same problem by one API, and by one engine if a number is given."""
        return self.but(engine=number, knobs=knobs)

    def with_own_workspace(self: _Self) -> _Self:
        """With the workspace that cuDNN asks for."""
        return self if self.workspace is None else self.but(workspace=None)

    def to_message(self) -> dict[str, Any]:
        """Only what is not a default, so that a new field changes no existing message."""
        described: Any = self
        values = ((field, getattr(self, field.name)) for field in fields(described))
        return {field.name: value for field, value in values if value != field.default}

    @classmethod
    def from_message(cls: type[_Self], message: dict[str, Any]) -> _Self:
        return cls(**{name: as_tuples(value) for name, value in message.items()})


class LayerPass(Problem):
    """One pass of a layer that users can describe with flags."""

    @property
    def tensors(self) -> dict[str, Tensor]:
        raise NotImplementedError

    @property
    def batch(self) -> int:
        raise NotImplementedError

    @property
    def elements(self) -> int:
        return sum(tensor.elements for tensor in self.tensors.values())

    @property
    def parameter_bytes(self) -> int:
        """The part of `bytes` that does not grow with the batch."""
        return 0


def passes_in(given: object) -> list[Problem]:
    """Of one pass, one layer, or a list of either."""
    layers = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    passes: list[Any] = [one for each in layers for one in (each if isinstance(each, list | tuple) else [each])]
    if not passes:
        raise InputError("there is nothing to diagnose.")
    if not all(isinstance(each, Problem) for each in passes):
        raise InputError(
            "diagnose takes what convolution() or attention() returns, or a list of those. "
            "A log is for diagnose_log, a suite for check, and a PyTorch module for check_model."
        )
    return passes


def as_tuples(value: Any) -> Any:
    return tuple(map(as_tuples, value)) if isinstance(value, list) else value
