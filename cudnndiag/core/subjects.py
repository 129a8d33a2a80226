"""What a case is about. Every subject is frozen and hashable, so that it can be a key."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, TypeVar, cast

from cudnndiag.core.errors import InputError

Knobs = tuple[tuple[str, int], ...]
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


class Problem(Subject):
    """A subject that is described in full, so that it can be run. The defaults suit the graph API.

    Each subclass is a frozen dataclass with at least the fields `engine` and `knobs`.
    """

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
    def well_formed(self) -> bool:
        """Whether its sizes define a result."""
        return True

    @property
    def bytes(self) -> int:
        """What its tensors take on the device."""
        raise NotImplementedError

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
