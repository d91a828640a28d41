"""A Sphinx extension that runs ``notebooks/*.ipynb`` through papermill into ``book/chapters``.

``DIFFOT_PROFILE`` names the profile. A notebook runs again when it, the profile, the data folder,
the package or a recorded result has changed.
"""

import hashlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import nbformat
import papermill
from nbclient.exceptions import DeadKernelError
from sphinx.errors import ExtensionError
from sphinx.util.logging import getLogger

from diffot_lightning.replication.results import output_folder

logger = getLogger(__name__)


def setup(app):
    app.warningiserror = True  # A broken link or a missing page must fail the plain command too.
    app.connect("config-inited", lambda app, config: run_all(Path(app.srcdir)))
    return {"parallel_read_safe": True}


def run_all(book):
    """Bring every chapter up to date."""
    profile = os.environ.get("DIFFOT_PROFILE", "quick")
    root = book.parent
    results = output_folder() / "results"
    inputs = hashlib.sha256(f"{profile} {os.environ.get('DIFFOT_DATA')}".encode())
    for path in sorted([*(root / "diffot_lightning").rglob("*.py"), *results.rglob("*.json")]):
        inputs.update(path.name.encode() + path.read_bytes())

    # Quick notebooks are too small to gain from threads, so they share out the cores instead.
    workers = min(os.cpu_count() or 1, 4) if profile == "quick" else 1
    if workers > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    notebooks = sorted((root / "notebooks").glob("*.ipynb"))
    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(partial(run, book, profile, inputs.digest()), notebooks))


def run(book, profile, inputs, notebook):
    """Run one notebook, unless its chapter was made from the same inputs."""
    chapter = book / "chapters" / notebook.name
    stamp = chapter.with_suffix(".sha256")
    digest = hashlib.sha256(inputs + notebook.read_bytes()).hexdigest()
    if chapter.exists() and stamp.exists() and stamp.read_text() == digest:
        return
    output = book / "_build" / "papermill" / notebook.name
    for folder in (output.parent, chapter.parent):
        folder.mkdir(parents=True, exist_ok=True)

    start = time.perf_counter()
    try:
        executed = papermill.execute_notebook(
            notebook,
            output,
            parameters={"profile": profile},
            kernel_name="python3",
            progress_bar=False,
            # Not papermill's cwd=, which changes the folder of all our threads.
            resources={"metadata": {"path": str(book.parent)}},
        )
    except (papermill.PapermillExecutionError, DeadKernelError) as error:
        raise ExtensionError(
            f"{notebook.name} failed; its output is in {output}.\n{error}"
        ) from None
    # After sys.exit(0) in a cell, papermill skips the rest and reports success.
    if any(cell.metadata.papermill.status != "completed" for cell in executed.cells):
        raise ExtensionError(f"{notebook.name} stopped early; its output is in {output}.")

    arrange(executed.cells, profile)
    nbformat.write(executed, chapter)
    stamp.write_text(digest)
    logger.info("ran %s in %.0f s", notebook.name, time.perf_counter() - start)


def arrange(cells, profile):
    """Fold the parameters away, under the heading "This run" if the chapter has one."""
    for cell in list(cells):
        if "injected-parameters" in cell.metadata.tags:
            cell.metadata.tags.append("remove-cell")
        if "parameters" in cell.metadata.tags:
            cell.metadata.tags.append("hide-input")
            cell.metadata.mystnb = {
                "code_prompt_show": f"Show the parameters (built with the {profile} profile)",
                "code_prompt_hide": "Hide the parameters",
            }
            if heading := next((other for other in cells if "## This run" in other.source), None):
                cells.remove(cell)
                cells.insert(cells.index(heading) + 1, cell)
