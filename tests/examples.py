"""The Python examples of docs/extending.md, each known by the file name in its first line."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/extending.md"


def python_examples():
    blocks = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    return {block.split()[1]: block for block in blocks}


def python_example(name):
    return python_examples()[name]
