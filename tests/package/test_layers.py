"""Imports and includes point down the layers of docs/maintainers/architecture.md."""

import ast
import graphlib
import re

import pytest

from support.jobs import ROOT

PACKAGE = ROOT / "horosign"
# The parts of a folder, from the bottom up. A part may use itself and the layers before its own.
LAYERS = {
    "horosign": [
        "_core _cuda _built _errors _log _torch _released",
        "_kernels",
        "optim signs",
        "_outer",
        "_job",
        "_collectives",
        "_swarm",
        "_backend _training",
        "_state",
        "_elastic _frameworks",
    ],
    "horosign._training": [
        "common backward clipping mistakes",
        "schedules",
        "gradients local swarm hooks",
        "driver",
        "assembly",
        "wrapper",
        "handle",
    ],
    "horosign._training.gradients": [
        "reducers",
        "weights synchronous",
        "swaps in_step in_backward",
        "late host_mean",
        "delayed asynchronous",
    ],
}
NATIVE = ["kernels", "transport", "collectives", "engine", "bindings"]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py*")
    if path.suffix in (".py", ".pyi")
}


def imports(source):
    """The modules of horosign that it imports, also inside functions and for types alone."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "an import is relative"
            whole = (f"{node.module}.{alias.name}" for alias in node.names)
            names |= {name if name in MODULES else node.module for name in whole}
    return names & MODULES.keys()


USES = {module: imports(path.read_text()) for module, path in MODULES.items()}


def part_of(module, folder):
    inside = module.removeprefix(f"{folder}.")
    return "" if inside == module else inside.split(".")[0]


def test_an_import_for_types_alone_counts():
    source = "if TYPE_CHECKING:\n    from horosign._training.driver import Driver"
    assert imports(source) == {"horosign._training.driver"}


@pytest.mark.parametrize("folder", LAYERS)
def test_no_import_points_upward(folder):
    layer = {name: n for n, names in enumerate(LAYERS[folder]) for name in names.split()}
    parts = {part_of(module, folder) for module in MODULES} - {""}
    if folder == "horosign":  # Public modules are above all the rest.
        parts = {part for part in parts if re.match("_[a-z]", part) or part in layer}
    assert parts == layer.keys(), "give each part a layer"
    upward = [
        f"{module} imports {used}"
        for module in MODULES
        if (own := part_of(module, folder)) in layer
        for used in USES[module]
        if used == "horosign" or (other := part_of(used, folder)) not in ("", own)
        if used == "horosign" or layer.get(other, 99) >= layer[own]
    ]
    assert upward == []


def test_no_private_files_import_each_other():
    private = {module: uses for module, uses in USES.items() if "._" in module}
    assert len(list(graphlib.TopologicalSorter(private).static_order())) >= len(private)


def test_the_rest_reaches_an_optimizer_through_its_handle_alone():
    for module, path in MODULES.items():
        if module != "horosign" and not module.startswith("horosign._training"):
            used = {own for own in USES[module] if own.startswith("horosign._training")}
            assert used <= {"horosign._training.handle"}, module
            assert not re.search(r"\._driver\b", path.read_text()), module


def test_only_the_mpi_bootstrap_uses_mpi4py():
    users = set()
    for path in PACKAGE.rglob("*.py"):
        # Annotations may name the type of a communicator that a user passes.
        source = re.sub(r"if TYPE_CHECKING:\n( +.*\n)+", "", path.read_text())
        if re.search(r"(import|from) mpi4py|\bMPI\.[A-Z_]", source):
            users.add(str(path.relative_to(PACKAGE)))
    assert users == {"_job/mpi.py", "_job/mpi_bootstrap.py"}


def test_no_include_points_upward():
    upward = [
        f"{path.relative_to(ROOT)}: {other}"
        for number, layer in enumerate(NATIVE)
        for path in (ROOT / "csrc" / layer).rglob("*.*")
        for other in re.findall(r'#include "(\w+)/', path.read_text())
        if other not in NATIVE[: number + 1]
    ]
    assert upward == []


def test_only_the_lowest_private_modules_lie_outside_a_folder():
    loose = {path.stem for path in PACKAGE.glob("_[a-z]*.py*")}
    assert loose <= {*LAYERS["horosign"][0].split(), "_kernels"}
    assert len(loose) <= 8
