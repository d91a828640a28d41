import importlib.util
import json
import tomllib
from pathlib import Path

import nbformat
import papermill
import pytest
import yaml
from nbformat.v4 import new_code_cell, new_notebook
from sphinx.errors import ExtensionError

import diffot_lightning
from diffot_lightning.replication.publish import headlines

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_has_no_outputs_and_checks_its_parameters(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells)
    assert "parameters" in cells[0].metadata.tags
    assert "check_parameters()" in cells[1].source
    assert papermill.inspect_notebook(str(path))["profile"]["default"] == '"quick"'


def test_the_reference_lists_every_public_name():
    page = (ROOT / "book/api.md").read_text("utf-8")
    names = {*diffot_lightning.__all__, *diffot_lightning.solvers.__all__} - {"solvers"}
    assert [name for name in names if f".{name}\n" not in page] == []


def test_the_readme_shows_the_books_headline_figures(monkeypatch):
    monkeypatch.delenv("DIFFOT_OUTPUT", raising=False)
    readme = (ROOT / "README.md").read_text("utf-8")
    assert headlines.refreshed(readme) == readme, headlines.__doc__
    assert headlines.refreshed(readme.replace("| No adaptation |", "| stale |")) == readme


def test_the_citation_file_names_this_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert yaml.safe_load((ROOT / "CITATION.cff").read_bytes())["version"] == project["version"]


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Run the book's extension on one toy notebook, and return how often that has run."""
    spec = importlib.util.spec_from_file_location("extension", ROOT / "book/_ext/run_notebooks.py")
    extension = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    monkeypatch.setenv("DIFFOT_OUTPUT", str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for folder in ("notebooks", "results"):
        (tmp_path / folder).mkdir()

    def run(last="", profile="quick"):
        sources = [
            'profile = ""',
            "with open('log', 'a') as log: print(profile, file=log)",
            last,
            "0",
        ]
        cells = [new_code_cell(source, id=f"c{index}") for index, source in enumerate(sources)]
        cells[0].metadata.tags = ["parameters"]
        notebook = new_notebook(cells=cells, metadata={"language_info": {"name": "python"}})
        nbformat.write(notebook, tmp_path / "notebooks/toy.ipynb")
        monkeypatch.setenv("DIFFOT_PROFILE", profile)
        extension.run_all(tmp_path / "book")
        return (tmp_path / "log").read_text().split()

    return run


def test_a_chapter_reruns_only_when_its_inputs_change(build, tmp_path):
    assert build() == build() == ["quick"]
    (tmp_path / "results/new.json").write_text("{}")
    assert build() == ["quick", "quick"]
    assert build(profile="cpu") == ["quick", "quick", "cpu"]


@pytest.mark.parametrize(
    ("cell", "message"), [("1 / 0", "failed"), ("raise SystemExit(0)", "stopped")]
)
def test_a_notebook_that_does_not_finish_fails_the_build(build, tmp_path, cell, message):
    with pytest.raises(ExtensionError, match=f"toy.ipynb {message}"):
        build(cell)
    assert not (tmp_path / "book/chapters/toy.ipynb").exists()


def test_a_notebook_on_two_ranks_matches_one_process(tmp_path, monkeypatch):
    from diffot_lightning.replication.chapters import visda

    monkeypatch.setenv("DIFFOT_OUTPUT", str(tmp_path / "two"))
    options = {"methods": "diffusion", "steps": 10, "seed": 1}
    papermill.execute_notebook(
        ROOT / "notebooks/visda.ipynb",
        tmp_path / "out.ipynb",
        options | {"devices": 2},
        cwd=ROOT,
        progress_bar=False,
    )
    [saved] = (tmp_path / "two/runs").rglob("*.json")
    [row] = json.loads(saved.read_text())["rows"]

    monkeypatch.setenv("DIFFOT_OUTPUT", str(tmp_path / "one"))
    assert row["per_class"] == visda.run(**options)["per_class"].item()
