"""Puts measured tables into the manual."""

import re

from .generator import ROOT
from .machine import BenchError, say

DOCS = ROOT / "docs"


def publish(page: str, name: str, text: str) -> None:
    """Replaces what stands between `<!-- name -->` and `<!-- /name -->`."""
    path = DOCS / page
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    block = re.compile(f"{re.escape(opening)}.*{re.escape(closing)}", re.DOTALL)
    new, count = block.subn(lambda _: f"{opening}\n{text}\n{closing}", path.read_text())
    if not count:
        raise BenchError(f"{path} has no {opening} and {closing}: put them where the table goes")
    path.write_text(new)
    say(f"rewrote {path}")
