"""Imported first, to say why the extension is missing before a stranger error does."""

import importlib.util
from pathlib import Path

if importlib.util.find_spec("horosign._core") is None:
    raise ImportError(
        f"horosign was imported from {Path(__file__).parent}, which lacks its compiled engine. If "
        "that is a clone, it hides the installed package: run from another directory, or install "
        "with `pip install -e .`"
    )
