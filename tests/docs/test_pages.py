"""The manual's links lead somewhere, and its names are those of the code."""

import ast
import functools
import importlib
import os
import re

import pytest
import torch

import horosign as hs
from support import ROOT
from support.manual import DOCS, FENCED, PAGES, blocks

SOURCES = ["horosign", "launch", "csrc", "tests", "make", "examples", "benchmarks", "build_backend"]
SUFFIXES = {".py", ".cpp", ".h", ".cu", ".mk", ".sh", ".txt", ".toml", ".sbatch"}


@functools.cache
def text_of(path):
    return path.read_text(encoding="utf-8")


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", FENCED.sub("", text_of(page)))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", text_of(page)))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in link]


def target(link, folder, page=None):
    name = link.partition("#")[0]
    return (folder / name).resolve() if name else page


def leads_somewhere(link, folder, page=None):
    path, anchor = target(link, folder, page), link.partition("#")[2]
    return path.exists() and (not anchor or anchor in anchors(path))


def sources():
    below = (path for folder in SOURCES for path in (ROOT / folder).rglob("*"))
    files = [path for path in (*ROOT.iterdir(), *below) if path.suffix in SUFFIXES]
    return [*files, ROOT / "Makefile", ROOT / ".ci/run"]


def mentions(pattern, files=PAGES):
    return {(path, found) for path in files for found in re.findall(pattern, text_of(path))}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: os.path.relpath(page, ROOT))
def test_every_link_and_anchor_exists(page):
    assert [link for link in links(page) if not leads_somewhere(link, page.parent, page)] == []


def test_every_page_and_picture_is_linked_from_another_page():
    linked = {target(link, page.parent) for page in PAGES for link in links(page)}
    assert {path.resolve() for path in DOCS.rglob("*.*")} - linked == set()


def test_every_page_that_any_file_mentions_exists():
    found = mentions(r"\bdocs/[\w/-]+\.(?:md|png|svg)(?:#[\w-]+)?", [*sources(), *PAGES])
    assert {(path, link) for path, link in found if not leads_somewhere(link, ROOT)} == set()


def test_every_example_and_make_target_in_the_manual_exists():
    assert {
        path for _, path in mentions(r"examples/\w+\.py") if not (ROOT / path).exists()
    } == set()
    rules = mentions(r"(?m)^([\w -]+):", [ROOT / "Makefile", *ROOT.glob("make/*.mk")])
    targets = {name for _, names in rules for name in names.split()}
    assert {name for _, name in mentions(r"(?m)(?:`|^)make ([a-z-]+)(?:`|$| +[A-Z#])")} <= targets


def test_every_extra_that_the_manual_installs_exists():
    extras = set(re.findall(r"(?m)^(\w+) = \[", text_of(ROOT / "pyproject.toml")))
    for page, names in mentions(r'["`]\.\[([\w,]+)\]'):
        assert set(names.split(",")) <= extras, page


def test_every_name_in_the_manual_exists_and_all_its_python_parses():
    for _, name in mentions(r"\b(?:hs|hvd)\.(\w+(?:\.\w+)*)"):
        functools.reduce(getattr, name.split("."), hs)
    for block in (block for page in PAGES for block in blocks(page)):
        if block.language == "python":
            ast.parse(block.text.replace(", *,", ","))  # Signatures are printed as calls.


def test_the_reference_has_every_public_name():
    words = {word for _, word in mentions(r"\w+", list(DOCS.glob("reference/*.md")))}
    modules = [hs, hs.optim, hs.elastic, hs.signs, importlib.import_module("horosign.runner")]
    names = {name for module in modules for name in module.__all__}
    names |= {"Trainer", "TrainerMixin", "Accelerator", "HorosignStrategy"}
    wrapper = importlib.import_module(hs.DistributedOptimizer.__globals__["__name__"]).Wrapper
    for kind in (wrapper, hs.CommStats, hs.ProcessSet, hs.Swarm, hs.elastic.ElasticSampler):
        names |= {name for name in vars(kind) if not name.startswith("_")}
    assert names - set(dir(torch.optim.Optimizer)) - words == set()
