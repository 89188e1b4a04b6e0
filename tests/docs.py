"""The docs' code, as the tests read it."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.S | re.M)


def commands(page):
    """Its shell lines, without their comments."""
    lines = (line for block in blocks(page, "sh") for line in block.splitlines())
    return [command for line in lines if (command := re.sub(r"\s+# .*", "", line))]
