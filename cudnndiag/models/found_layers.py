"""What was found in a model: its distinct layers, and what could not be checked."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from cudnndiag.core.errors import InputError
from cudnndiag.core.results.finding import Finding, merged
from cudnndiag.core.results.where import Where, where_text
from cudnndiag.core.subjects import Problem
from cudnndiag.core.suites import Layer, Suite
from cudnndiag.ops.registry import syntax_named


@dataclass
class FoundLayers:
    """Remarks are kept by their words, so that a hundred equal blocks make one."""

    _places: dict[Problem, dict[Where, None]] = field(default_factory=dict)
    _notices: dict[str, list[Where]] = field(default_factory=dict)
    _gaps: dict[str, list[Where]] = field(default_factory=dict)
    _faults: list[Finding] = field(default_factory=list)

    def add(self, kind: str, options: Mapping[str, object], where: Where) -> None:
        try:
            problems = syntax_named(kind).describe(options)
        except InputError as error:
            reason = str(error).partition(" (example")[0].replace("--", "").rstrip(".")
            self.gap(f"A layer was not checked, since it cannot be described: {reason}", where)
            return
        for problem in problems:
            self._places.setdefault(problem, {})[where] = None

    def notice(self, words: str, *places: Where) -> None:
        self._notices.setdefault(words, []).extend(places)

    def gap(self, words: str, *places: Where) -> None:
        """Something that cuDNN may be given and that was not checked. It keeps the verdict from ok."""
        self._gaps.setdefault(words, []).extend(places)

    def fault(self, finding: Finding, where: Where) -> None:
        """What stops the model, and what no run of its described layers need show."""
        self._faults.append(replace(finding, where=[where]))

    def suite(self) -> Suite:
        passes: dict[Problem, list[Problem]] = {}
        for problem in self._places:
            passes.setdefault(problem.without_pass(), []).append(problem)
        layers = []
        for own in passes.values():
            places = {problem: list(self._places[problem]) for problem in own}
            first = places[own[0]][0]
            layers.append(Layer(first.module or where_text([first]) or None, own, places=places))
        return Suite(layers, _sentences(self._notices), _sentences(self._gaps), merged(self._faults))


def _sentences(remarks: dict[str, list[Where]]) -> list[str]:
    return [f"{words} ({at})." if (at := where_text(places)) else f"{words}." for words, places in remarks.items()]
