"""Prints each dependency at its lower bound, for `make test-lowest`."""

import re
import tomllib
from pathlib import Path

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for line in project["dependencies"] + project["optional-dependencies"]["serve"]:
        if bound := re.match(r"([\w-]+)>=([\d.]+)", line):
            print(f"{bound[1]}=={bound[2]}")
