"""The adapters lean on a few private names of their hosts, each host's in one file."""

import ast
import importlib
import re
from importlib import import_module
from pathlib import Path

import pytest

import functrain.integrations

FOLDER = Path(functrain.integrations.__file__).parent
HOSTS = {
    "lightning": ("lightning.pytorch", ["trainer", "loops", "strategies", "utilities"]),
    "transformers": ("transformers", ["trainer.py"]),
    "accelerate": ("accelerate", ["accelerator.py"]),
    "ignite": ("ignite", ["engine"]),
}


def foreign_private_names(path):
    """Private attributes, keywords and names in strings, other than those the file defines."""
    used, own = set(), set()
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                own.add(name)
            case ast.FunctionDef(name=name) | ast.Name(id=name):
                own.add(name)
            case ast.Attribute(attr=name) | ast.keyword(arg=name) | ast.Constant(value=name):
                used.add(name)
    return {name for name in used - own if re.fullmatch(r"_[a-z]\w+", str(name))}


@pytest.mark.parametrize("host", HOSTS)
def test_the_host_still_has_every_private_name_that_we_use(host):
    module, places = HOSTS[host]
    root = Path(importlib.import_module(module).__file__).parent
    files = [file for place in places for file in [root / place, *(root / place).rglob("*.py")]]
    words = set(re.findall(r"\w+", "\n".join(f.read_text() for f in files if f.is_file())))
    used = foreign_private_names(FOLDER / host / "_private.py")
    assert used and not used - words, f"{host} no longer has {sorted(used - words)}"


@pytest.mark.parametrize("adapter", HOSTS)
def test_an_adapter_uses_no_private_name_of_its_host_or_of_embedding(adapter):
    assert (
        foreign_private_names(Path(import_module(f"functrain.integrations.{adapter}").__file__))
        == set()
    )
