import re
import subprocess
import sys

import functrain as ft
from tests import surface


def test_the_api_page_lists_exactly_what_is_public():
    # A name or argument that is on the page may not go. To add one: python -m tests.surface
    assert surface.render() == surface.PAGE.read_text()


def test_editors_see_the_same_names_as_the_interpreter():
    source = (surface.PAGE.parent.parent / "functrain/__init__.py").read_text()
    typed = re.findall(r"^    from functrain\.(\S+) import (.*)$", source, re.M)
    assert {name: module for module, names in typed for name in names.split(", ")} == ft._LAZY
    assert set(ft._LAZY) <= set(ft.__all__) == set(dir(ft))


def test_reading_a_state_needs_no_torch():
    code = "import sys, functrain.trackers; functrain.read_state; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
