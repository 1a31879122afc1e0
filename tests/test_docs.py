"""The examples in the README, the manual and the docstrings all run, and print what they show."""

import doctest
import importlib
import json
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import advsvm

ROOT, PACKAGE = Path(__file__).parents[1], Path(advsvm.__file__).parent
BLOCK = re.compile(r"^```pycon\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def with_examples(paths):
    return [path for path in sorted(paths) if ">>> " in path.read_text(encoding="utf-8")]


PAGES = with_examples([ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
MODULES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in with_examples(PACKAGE.rglob("*.py"))
]


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    yield
    plt.close("all")


def run(tests):
    runner = doctest.DocTestRunner(False, False, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = []
    for test in tests:
        runner.run(test, out=report.append)
    if runner.failures:
        pytest.fail("".join(report), pytrace=False)
    assert runner.tries


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_page(page):
    parts = BLOCK.split(page.read_text(encoding="utf-8"))
    assert not re.search(r"^\s*>>> ", "".join(parts[::2]), re.MULTILINE), "not in a pycon block"
    # Prose becomes blank lines, so that a failure is reported at its line of the page.
    parts[::2] = ["\n" * (prose.count("\n") + 1) for prose in parts[::2]]
    scope = {"__name__": "__main__"}
    run([doctest.DocTestParser().get_doctest("".join(parts), scope, page.name, str(page), 0)])


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name):
    run(doctest.DocTestFinder().find(importlib.import_module(name)))


def test_the_reference_lists_every_public_name():
    text = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"^::: .*\.(\w+)$", text, re.MULTILINE))
    assert {*advsvm.__all__, "games", "plotting", "testing"} <= listed


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_stores_its_pictures_and_nothing_of_the_machine(path):
    """`python notebooks/store.py` writes them."""
    cells = [cell for cell in json.loads(path.read_bytes())["cells"] if "outputs" in cell]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert not any(cell["metadata"] for cell in cells)
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert [output.get("data", {}).pop("image/png", None) for output in outputs] != [None] * len(
        outputs
    )
    assert not re.search(r"/(tmp|home|root|usr|Users)/|site-packages|it/s|stderr", str(outputs))
    assert path.stat().st_size < 200_000
