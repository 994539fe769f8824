"""Runs the code in the README and the docs, and checks their links."""

import os
import re
import sys
import types
from pathlib import Path

import pytest

from tests.ranks import in_process

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def python_blocks(page):
    """The page with everything but its `python` blocks blanked, so that line numbers hold."""
    lines, inside = [], False
    for line in page.read_text().splitlines():
        lines.append(line if inside and not line.startswith("```") else "")
        inside = line == "```python" if line.startswith("```") else inside
    return "\n".join(lines)


def execute(page, folder):
    os.chdir(folder)
    module = sys.modules["page"] = types.ModuleType("page")
    exec(compile(python_blocks(page), str(page), "exec"), vars(module))
    for name, test in vars(module).items():
        if name.startswith("test_") and callable(test):
            test()
    return True


@pytest.mark.parametrize(
    "page", [page for page in PAGES if python_blocks(page).strip()], ids=lambda page: page.name
)
def test_the_code_on_the_page_runs(page, tmp_path):
    assert in_process(execute, page, tmp_path, timeout=600)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_on_the_page_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)(?:#([^)\s]+))?\)", page.read_text()
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
            ]
