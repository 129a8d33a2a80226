"""The manual's commands and code are run, where they need no GPU, and the package's edges are tried."""

import re
import shutil
import subprocess
import sys

import pytest

import cudnndiag
from cudnndiag.cli.main import cli
from tests.support import DATA, ENVIRONMENT, ROOT, convs_of, run

PAGES = [ROOT / "README.md", *(page for page in sorted((ROOT / "docs").glob("*.md")) if page.name != "findings.md")]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    return [line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("cudnndiag ")]


@pytest.fixture
def folder(tmp_path):
    """With the files that the examples name."""
    shutil.copy(DATA / "pastes/pytorch-dump-over-2g-elements.txt", tmp_path / "traceback.txt")
    (tmp_path / "logs").mkdir()
    shutil.copy(DATA / "logs/torch-conv-bias-relu.log.xz", tmp_path / "logs")
    (tmp_path / "layers.toml").write_text(blocks(ROOT / "docs/ci.md", "toml")[0])
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_commands(page, folder):
    for line in commands(page):
        command, _, comment = line.partition("  # ")
        if "GPU" in comment:
            for name, flags in re.findall(r"cudnndiag (\w+)((?:(?! -- | && ).)*)", command):
                known = {flag for parameter in cli.commands[name].params for flag in parameter.opts}
                assert set(re.findall(r"--[\w-]+", flags)) <= known, line
        else:
            done = run(command.removeprefix("cudnndiag "), cwd=folder)
            assert done.returncode == (1 if "exits 1" in comment else 0), (line, done.stdout, done.stderr)


def test_the_python_example(folder):
    (code,) = blocks(ROOT / "docs/json-and-python.md", "python")
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert convs_of(done.stdout.splitlines()[0])[0].well_formed


def test_links_lead_somewhere():
    links = [page.parent / link for page in PAGES for link in re.findall(r"\]\(([^)#]+)", page.read_text())]
    assert links
    assert [link for link in links if not link.exists()] == []


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_to_sections_lead_to_headings():
    links = [
        (page.parent / file if file else page, anchor)
        for page in PAGES
        for file, anchor in re.findall(r"\]\(([^)#]*)#([^)]+)\)", page.read_text())
    ]
    assert links
    assert [(page.name, anchor) for page, anchor in links if anchor not in anchors(page)] == []


def test_the_readme_leads_to_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}" not in readme] == []


def test_the_changelog_describes_this_version():
    assert f"\n## {cudnndiag.__version__} " in (ROOT / "CHANGELOG.md").read_text()


def test_ci_runs_the_readmes_test_line():
    (line,) = [line for block in blocks(PAGES[0], "sh") for line in block.splitlines() if "pytest" in line]
    assert line in (ROOT / ".ci/run").read_text()


def test_the_api_is_documented_and_loads_no_cuda():
    manual = (ROOT / "docs/json-and-python.md").read_text()
    assert [name for name in cudnndiag.__all__ if f"`{name}" not in manual] == []
    script = (
        "import sys; from cudnndiag import *; diagnose(convolution(shape='2,8,9,9'), Settings(target='h200'));"
        "print([name for name in sys.modules if name.startswith(('cuda.', 'cudnndiag.worker'))],"
        " 'libcu' in open('/proc/self/maps').read())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], env=ENVIRONMENT, text=True) == "[] False\n"


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        ("do", "doctor"),
        ("conv --dtype b", "bf16"),
        ("check --target h2", "h200"),
        ("explain chann", "channel-mismatch"),
    ],
)
def test_shell_completion(words, offered):
    variables = {"COMP_WORDS": f"cudnndiag {words}", "COMP_CWORD": str(len(words.split()))}
    assert run("", env=variables | {"_CUDNNDIAG_COMPLETE": "bash_complete"}).stdout == f"plain,{offered}\n"
