"""`make test-oldest` runs on exactly the oldest versions that pyproject.toml admits."""

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from support.jobs import ROOT

tomllib = pytest.importorskip("tomllib", reason="Python has it from 3.11 on")
FRAMEWORKS = ("accelerate", "lightning", "transformers")


def bounds(lines, operator):
    return {
        (requirement.name, Version(bound.version))
        for requirement in map(Requirement, lines)
        for bound in requirement.specifier
        if bound.operator == operator
    }


def test_the_oldest_requirements_are_the_floors():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = project["dependencies"] + [line for name in FRAMEWORKS for line in extras[name]]
    lines = (ROOT / "requirements-oldest.txt").read_text().splitlines()
    pinned = bounds([line for line in lines if line and not line.startswith("#")], "==")
    assert pinned == bounds(declared, ">=")
    assert {name for name, _ in pinned} == {Requirement(line).name for line in declared}
