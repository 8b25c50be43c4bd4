"""Imports and includes point down the layers of docs/architecture.md."""

import ast
import re

from support.jobs import ROOT

PACKAGE = ROOT / "horosign"
# From the bottom up. A module may use its own folder and the layers before it.
PYTHON = [
    "_core _cuda _built _errors _log _torch _released",
    "_kernels",
    "optim signs",
    "_outer",
    "_job",
    "_collectives",
    "_backend _training",
    "_state",
    "_elastic _frameworks",
]
NATIVE = ["kernels", "transport", "collectives", "engine", "bindings"]
LAYER = {name: number for number, names in enumerate(PYTHON) for name in names.split()}


def imports(path):
    """The dotted names that `path` imports, also inside functions."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_import_points_upward():
    upward = []
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        assert own in LAYER or not re.match("_[a-z]", own), f"give {own} a layer"
        for name in imports(path) if own in LAYER else ():
            package, other = f"{name}.".split(".")[:2]
            if package == "horosign" and other != own and LAYER.get(other, 99) >= LAYER[own]:
                upward.append(f"{path.relative_to(ROOT)}: {name}")
    assert upward == []


def test_only_the_mpi_bootstrap_uses_mpi4py():
    users = set()
    for path in PACKAGE.rglob("*.py"):
        # Annotations may name the type of a communicator that a user passes.
        source = re.sub(r"if TYPE_CHECKING:\n( +.*\n)+", "", path.read_text())
        if re.search(r"(import|from) mpi4py|\bMPI\.[A-Z_]", source):
            users.add(str(path.relative_to(PACKAGE)))
    assert users == {"_job/mpi.py"}


def test_no_include_points_upward():
    upward = [
        f"{path.relative_to(ROOT)}: {other}"
        for number, layer in enumerate(NATIVE)
        for path in (ROOT / "csrc" / layer).rglob("*.*")
        for other in re.findall(r'#include "(\w+)/', path.read_text())
        if other not in NATIVE[: number + 1]
    ]
    assert upward == []


def test_few_private_modules_lie_loose():
    assert len(list(PACKAGE.glob("_[a-z]*.py*"))) <= 8
