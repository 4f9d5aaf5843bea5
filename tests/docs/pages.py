"""The pages of the manual, and the programs in them.

The Python blocks of a page run in order as one program, except that a block with `__main__` in it
is a program of its own. Two kinds of HTML comment, which a reader does not see, steer this:
`<!-- fragment -->` before a block that cannot run alone, and `<!-- setup ... -->` around code that
the blocks after it need. A comment after a `print` call is the line that it must print.
"""

import re
import textwrap
from dataclasses import dataclass

from tests.support.outside import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

_CODE = re.compile(
    r"^<!-- setup\n(?P<setup>.*?)^-->"
    r"|(?P<fragment><!-- fragment -->\s*?)?^ *```python\n(?P<block>.*?)^ *```",
    re.MULTILINE | re.DOTALL,
)


@dataclass(frozen=True)
class Block:
    code: str
    runs: bool


def blocks(text):
    return [
        Block(textwrap.dedent(found["setup"] or found["block"]), not found["fragment"])
        for found in _CODE.finditer(text)
    ]


def programs(text):
    codes = [block.code for block in blocks(text) if block.runs]
    joined = "".join(code for code in codes if "__main__" not in code)
    return [code for code in codes if "__main__" in code] + ([joined] if joined else [])


def promised_output(program):
    return re.findall(r"^ *print\(.*\)  # (.+)$", program, re.MULTILINE)


def prose(text):
    return re.sub(r"^ *```.*?^ *```", "", text, flags=re.MULTILINE | re.DOTALL)


def links(text):
    outside_code = re.sub(r"`[^`\n]*`", "", prose(text))
    return re.findall(r"\]\(([^)\s]+)\)", outside_code)


def anchors(text):
    headings = re.findall(r"^#+ (.+)$", prose(text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def names_in_code(text):
    """Every word that the text sets as code."""
    return set(re.findall(r"[\w-]+", " ".join(re.findall(r"`+([^`]+)`+", text))))
