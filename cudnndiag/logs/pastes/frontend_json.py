"""The JSON of a graph, which NVIDIA's frontend prints in its log and which programs print when it fails."""

import json
import re
from itertools import pairwise
from typing import Any

from cudnndiag.core.errors import InputError

GRAPH_START = re.compile(r'\{\s{0,80}"context"\s{0,80}:')


def frontend_graphs(text: str) -> dict[int, dict[str, Any]]:
    """By where each starts. One that is cut off or damaged is empty."""
    starts = [match.start() for match in GRAPH_START.finditer(text)]
    return {start: _decoded(text[start:end]) for start, end in pairwise([*starts, len(text)])}


def _decoded(text: str) -> dict[str, Any]:
    try:
        # A wrap or a copy from a terminal may have broken its lines anywhere.
        graph, _ = json.JSONDecoder().raw_decode(text.replace("\n", ""))
    except ValueError:
        return {}
    except RecursionError:
        raise InputError("the input has JSON that is nested more than Python's parser can follow.") from None
    return dict(graph)
