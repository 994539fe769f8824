"""Prints pip constraints that hold each package at the oldest version `pyproject.toml` allows.

Packages named as arguments are held at their version in `constraints.txt` instead.
"""

import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent

if __name__ == "__main__":
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lists = [project["dependencies"], *project["optional-dependencies"].values()]
    floors = dict(re.findall(r"([\w-]+)>=([\d.]+)", str(lists)))
    usual = dict(re.findall(r"([\w-]+)==(\S+)", (ROOT / "constraints.txt").read_text()))
    if unknown := set(sys.argv[1:]) - (floors.keys() & usual.keys()):
        sys.exit(f"{', '.join(sorted(unknown))}: not a package with a floor and a usual version")
    for name, floor in sorted(floors.items()):
        print(f"{name}=={usual[name] if name in sys.argv[1:] else floor}")
    print("pyarrow<25")  # for `datasets`: newer ones need NumPy 2 without declaring it
    print("setuptools<81")  # the oldest TensorBoard's server imports pkg_resources
