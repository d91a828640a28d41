"""The package as a whole: its imports and its demo."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import diffot_lightning

PACKAGE = Path(diffot_lightning.__file__).parent
LAYERS = ["replication", "demo", "plots", "eeg", "training", "estimators", "solvers", "geometry"]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_run_one_way():
    edges = {
        (path.relative_to(PACKAGE).parts[0].removesuffix(".py"), name.split(".")[1])
        for path in PACKAGE.rglob("*.py")
        for name in imported(path)
        if name.startswith("diffot_lightning.")
    }
    edges = {edge for edge in edges if set(edge) <= set(LAYERS)}
    assert ("training", "solvers") in edges
    assert upward(edges, LAYERS) == []
    assert ("solvers", "geometry") not in edges


TRAINING = [
    *("classifier", "callback", "validation", "fit", "first_step", "step", "settings"),
    *("guard", "monitors", "progress", "replay", "loss", "target", "base"),
]
REPLICATION = [
    *("publish", "chapters", "reports", "protocols", "image_data", "image_folders", "datasets"),
    *("claims", "results", "parameters", "provenance"),
]


def edges_within(package, layers):
    edges = {
        (path.relative_to(PACKAGE).parts[1].removesuffix(".py"), name.split(".")[2])
        for path in (PACKAGE / package).rglob("*.py")
        for name in imported(path)
        if name.startswith(f"diffot_lightning.{package}.")
    }
    return {edge for edge in edges if set(edge) <= set(layers)}


def upward(edges, layers):
    return [edge for edge in edges if layers.index(edge[0]) > layers.index(edge[1])]


def test_imports_run_one_way_within_training():
    edges = edges_within("training", TRAINING)
    assert ("step", "replay") in edges
    assert upward(edges, TRAINING) == []
    assert not edges & {("replay", "target"), ("loss", "target"), ("loss", "base")}


def test_imports_run_one_way_within_replication():
    edges = edges_within("replication", REPLICATION)
    assert ("chapters", "protocols") in edges
    assert upward(edges, REPLICATION) == []
    assert ("chapters", "chapters") not in edges


def test_every_chapter_has_a_notebook_of_its_name():
    chapters = {path.stem for path in (PACKAGE / "replication/chapters").glob("[!_]*.py")}
    notebooks = {path.stem for path in (PACKAGE.parent / "notebooks").glob("*.ipynb")}
    assert chapters == notebooks - {"scorecard"}


def test_the_public_names_need_no_optional_dependency():
    optional = ["mne", "pyriemann", "skada", "timm", "pytorch_lightning"]
    blocked = f"import sys; sys.modules.update(dict.fromkeys({optional}))"
    subprocess.run([sys.executable, "-c", f"{blocked}; from diffot_lightning import *"], check=True)
    # torchmetrics imports these where it finds them, so only the source can show that we do not.
    core = [path for layer in LAYERS[4:] for path in (PACKAGE / layer).rglob("*.py")]
    packages = {name.split(".")[0] for path in core for name in imported(path)}
    assert "torch" in packages
    assert not packages & {"matplotlib", "torchvision", "pandas"}


def test_the_demo_shows_a_gain():
    demo = [sys.executable, "-m", "diffot_lightning.demo"]
    printed = subprocess.check_output(demo, cwd=PACKAGE.parent, text=True)
    without, adapted = map(float, re.findall(r"([\d.]+)%", printed))
    assert adapted > without + 15
