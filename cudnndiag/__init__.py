"""Diagnose cuDNN convolutions. The names below are the public API; importing them loads no CUDA."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cudnndiag.api import check, convolution, diagnose, diagnose_log
    from cudnndiag.model.conv import Conv
    from cudnndiag.model.errors import InputError
    from cudnndiag.model.evidence import Attempt, Case
    from cudnndiag.model.finding import Finding, Fix
    from cudnndiag.model.report import Report
    from cudnndiag.model.settings import Settings

__version__ = "0.1.0"
__all__ = [
    "Attempt",
    "Case",
    "Conv",
    "Finding",
    "Fix",
    "InputError",
    "Report",
    "Settings",
    "check",
    "convolution",
    "diagnose",
    "diagnose_log",
]

_HOMES = {
    "Attempt": "model.evidence",
    "Case": "model.evidence",
    "Conv": "model.conv",
    "Finding": "model.finding",
    "Fix": "model.finding",
    "InputError": "model.errors",
    "Report": "model.report",
    "Settings": "model.settings",
}


def __getattr__(name: str) -> Any:
    # On first use, since the worker and --help import this package too and need none of it.
    if name not in __all__:
        raise AttributeError(f"module 'cudnndiag' has no attribute {name!r}")
    return getattr(import_module(f"cudnndiag.{_HOMES.get(name, 'api')}"), name)
