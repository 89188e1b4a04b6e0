"""The docs' code, as the tests read it."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = {
    "README": ROOT / "README.md",
    **{
        path.relative_to(ROOT / "docs").with_suffix("").as_posix(): path
        for path in sorted(ROOT.glob("docs/**/*.md"))
    },
}


def blocks(page):
    """Each one's language and code, in order."""
    return re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text(), re.S | re.M)


def lines_of(shell_code):
    """Without their comments."""
    return list(filter(None, (re.sub(r"\s+# .*", "", line) for line in shell_code.splitlines())))


def commands(page):
    return [line for language, code in blocks(page) if language == "sh" for line in lines_of(code)]
