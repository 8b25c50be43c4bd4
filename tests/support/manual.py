"""Reads the manual's pages, so that tests can follow them word for word."""

import re
from typing import NamedTuple

from support import ROOT

DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md")])
FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    text: str

    def save(self, folder):
        """Write a script to the file that its first line names."""
        path = folder / re.match(r"# (\w+\.py)\n", self.text)[1]
        path.write_text(self.text)
        return path

    def command(self):
        assert self.language == "sh"
        return ["bash", "-ec", self.text]


def blocks(page):
    """The code blocks of a page, in order."""
    found = FENCED.findall((DOCS / page).read_text(encoding="utf-8"))
    return [Block(language, re.sub(f"(?m)^{indent}", "", text)) for indent, language, text in found]
