"""Layers to check, from a file, a model or a list."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cudnndiag.core.results.finding import Finding
from cudnndiag.core.results.where import Where
from cudnndiag.core.subjects import Problem


class Layer(NamedTuple):
    name: str | None
    problems: Sequence[Problem]
    expect: str = "ok"
    places: Mapping[Problem, Sequence[Where]] | None = None  # of each pass, in the model that the layer is from


class Suite(NamedTuple):
    layers: Sequence[Layer]
    notices: Sequence[str] = ()
    gaps: Sequence[str] = ()  # what of a model is missing from the layers
    faults: Sequence[Finding] = ()  # of the model itself
