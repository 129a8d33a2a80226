"""The report as JUnit XML: a test for each operation and pass. It is never all green unless the exit code is 0."""

from xml.etree import ElementTree

from cudnndiag.core.results.diagnosis import Conclusion
from cudnndiag.core.results.evidence import Case
from cudnndiag.core.results.finding import Finding, errors_in
from cudnndiag.core.results.verdict import counts_as
from cudnndiag.render import finding_text
from cudnndiag.render.cases import layer_line
from cudnndiag.render.lines import Line, plain
from cudnndiag.render.safe import safe_line

_TAGS = {"failed": "failure", "undetermined": "error", "excused": "skipped"}


def render(report: Conclusion, fail_on: str) -> str:
    suite = ElementTree.Element("testsuite", name="cudnndiag")
    properties = ElementTree.SubElement(suite, "properties")
    facts = {
        "evidence": report.evidence,
        "cudnn_version": report.environment.cudnn_version,
        "gpu": report.environment.gpu,
    }
    for name, value in facts.items():
        ElementTree.SubElement(properties, "property", name=name, value=safe_line(value or ""))
    by_case: dict[int | None, list[Finding]] = {}
    for finding in report.findings:
        for place in tuple(map(id, finding.cases)) or (None,):
            by_case.setdefault(place, []).append(finding)
    names: dict[str, int] = {}
    for case in report.cases:
        name = f"{case.name or layer_line(case)} [{case.pass_name}]"
        names[name] = names.get(name, 0) + 1
        if names[name] > 1:
            name += f" #{names[name]}"
        verdict = "excused" if case.in_baseline else counts_as(case)
        _add(suite, report, name, verdict, by_case.get(id(case), []), fail_on, case)
    shown = suite.find("testcase/failure") is not None or suite.find("testcase/error") is not None
    if None in by_case or not report.cases or (report.verdict != "ok" and not shown) or report.interrupted:
        general = by_case.get(None, [])
        blameless = shown and not report.interrupted and not errors_in(general)
        _add(suite, report, "verdict", "ok" if blameless else report.verdict, general, fail_on, None)
    for attribute, path in (("tests", ""), ("failures", "/failure"), ("errors", "/error"), ("skipped", "/skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase{path}"))))
    suite.set("time", f"{sum(case.seconds or 0 for case in report.cases):.3f}")
    root = ElementTree.Element("testsuites", {key: value for key, value in suite.items() if key != "skipped"})
    root.append(suite)
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, encoding="us-ascii")
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{document.decode()}\n'


def _add(
    suite: ElementTree.Element,
    report: Conclusion,
    name: str,
    verdict: str,
    findings: list[Finding],
    fail_on: str,
    case: Case | None,
) -> None:
    test = ElementTree.SubElement(suite, "testcase", classname="cudnndiag", name=safe_line(name))
    test.set("time", f"{(case and case.seconds) or 0:.3f}")
    if fail_on == "warning" and any(finding.severity == "warning" for finding in findings):
        verdict = "failed"
    lines = [line for finding in findings for line in finding_text.in_full(report, finding)]
    text = plain([*lines, *([Line(case.command, is_command=True)] if case and case.command else [])])
    if verdict == "ok":
        ElementTree.SubElement(test, "system-out").text = text
        return
    message, kind = (findings[0].message, findings[0].code) if findings else (report.summary, verdict)
    ElementTree.SubElement(test, _TAGS[verdict], message=safe_line(message), type=kind).text = text
