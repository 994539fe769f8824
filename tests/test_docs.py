"""Runs the code in the README and the docs, and checks their links and the errors they quote."""

import ast
import os
import re
import sys
import types
from functools import cache
from pathlib import Path

import pytest
import torch

from functrain import errors
from tests.ranks import in_process

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TROUBLESHOOTING = (ROOT / "docs/troubleshooting.md").read_text()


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


def test_the_loop_in_the_readmes_diff_resumes_exactly(tmp_path, monkeypatch):
    diff = re.search(r"```diff\n(.*?)```", PAGES[0].read_text(), re.S)[1]
    loop = "\n".join(line[1:] for line in diff.splitlines() if not line.startswith("-"))

    def train(folder, crash_at=None):
        (tmp_path / folder).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / folder)
        torch.manual_seed(0)
        model, batches = torch.nn.Linear(2, 1), []

        def loss_fn(model, batch):
            if len(batches) == crash_at:
                raise MemoryError
            batches.append(batch)
            return model(batch).square().mean()

        loader = torch.utils.data.DataLoader(torch.randn(24, 2), batch_size=2, shuffle=True)
        optimizer = torch.optim.Adam(model.parameters())
        exec(loop, {"model": model, "optimizer": optimizer, "loader": loader, "loss_fn": loss_fn})
        return len(batches), model.weight.tolist()

    with pytest.raises(MemoryError):
        train("crashed", crash_at=105)
    (resumed_steps, resumed), (all_steps, unbroken) = train("crashed"), train("unbroken")
    assert (resumed_steps, all_steps) == (20, 120)
    assert resumed == unbroken


@cache
def source():
    """Each node of the package's syntax trees, with its file."""
    paths = sorted(ROOT.glob("functrain/**/*.py"))
    return [(path, node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def test_troubleshooting_names_every_exception():
    assert [name for name in errors.__all__ if f"`{name}`" not in TROUBLESHOOTING] == []


def test_troubleshooting_has_a_row_for_every_name_that_accept_takes():
    names = {
        re.sub(r"\{.*?\}", "*", ast.unparse(node.args[0])).removeprefix("f").strip("'")
        for path, node in source()
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "Change"
        if "history" not in path.relative_to(ROOT).parts  # replay's Change is another class
    }
    tables = TROUBLESHOOTING.partition("## Nothing trains")[0]
    rows = {re.sub("<.*?>", "*", each) for each in re.findall(r"^\| `(\S+)` \|", tables, re.M)}
    assert rows == names | {"*.class", "*.requires_grad"}  # which are settings in the code


def test_the_messages_that_troubleshooting_quotes_exist():
    docstrings = {id(node.value) for _, node in source() if isinstance(node, ast.Expr)}
    texts = "\n".join(
        node.value
        for _, node in source()
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        if id(node) not in docstrings
    )
    quotes = re.findall(r"\*([^*\n]+)\*", TROUBLESHOOTING.partition("\n## ")[2])
    assert len(quotes) > 50
    assert [each for each in quotes if each not in texts] == []
