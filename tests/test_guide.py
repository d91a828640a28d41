"""The guide's examples run.

A page's ``python`` blocks run in order as one script, with any ``<!-- setup ... -->`` comments
among them. Its ``py`` blocks need GPUs or the reader's own files, and are only parsed.
"""

import ast
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted((ROOT / "book/guide").glob("*.md"))
FLAGS = re.DOTALL | re.MULTILINE


def script_of(page):
    blocks = re.findall(
        r"^(?:```python|<!-- setup)\n(.*?)^(?:```|-->)$", page.read_text("utf-8"), FLAGS
    )
    return "\n".join(blocks)


@pytest.mark.parametrize("page", [*filter(script_of, PAGES)], ids=lambda page: page.stem)
def test_the_examples_run(page, tmp_path, monkeypatch):
    script = tmp_path / "example.py"
    script.write_text(script_of(page), "utf-8")
    monkeypatch.chdir(tmp_path)
    with patch.dict(os.environ, PYTHONPATH=str(ROOT), MPLBACKEND="agg"):
        # Lightning starts each further rank by running the script again.
        if re.search(r"devices=[2-9]", script_of(page)):
            subprocess.run([sys.executable, script], check=True, timeout=600)
        else:
            runpy.run_path(str(script), run_name="__main__")


PY_BLOCK = re.compile(r"^```py\n(.*?)^```$", FLAGS)
OTHER_EXAMPLES = {
    f"{page.stem}-{number}": block
    for page in [*PAGES, ROOT / "book/intro.md", ROOT / "README.md"]
    for number, block in enumerate(PY_BLOCK.findall(page.read_text("utf-8")))
}


@pytest.mark.parametrize("name", OTHER_EXAMPLES)
def test_the_other_examples_parse(name):
    assert ast.parse(OTHER_EXAMPLES[name], name).body
