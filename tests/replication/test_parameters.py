import pytest
import yaml
from IPython.core.interactiveshell import InteractiveShell
from papermill.translators import translate_parameters
from traitlets.config import Config

from diffot_lightning.replication.parameters import chosen, data_folder

CHECK = "from diffot_lightning.replication.parameters import check_parameters\ncheck_parameters()"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (None, None),
        ({"seed": -5, "record": True, "data": 'C:\\my "data" {x}'}, None),
        ({"sead": 5}, "Unknown parameter 'sead'. Did you mean 'seed'?"),
        ({"record": "false"}, "Write flags as True or False"),
    ],
)
def test_parameters_are_checked_as_papermill_injects_them(given, message, tmp_path):
    config = Config(HistoryManager={"enabled": False})
    shell = InteractiveShell.instance(config=config, ipython_dir=str(tmp_path))
    try:
        shell.run_cell('seed = 0  # first\ndata = ""\nrecord = False', store_history=True)
        if given:
            shell.run_cell(translate_parameters("python3", "python", given), store_history=True)
        error = shell.run_cell(CHECK, store_history=True).error_in_exec
    finally:
        shell.cleanup()
        InteractiveShell.clear_instance()
    assert error is None if message is None else message in str(error)


def test_a_list_of_names():
    assert chosen("method", " b, a ", "abc") == ["b", "a"]
    assert chosen("method", "", "abc") == ["a", "b", "c"]
    assert chosen("method", [], "abc", ["c"]) == ["c"]
    with pytest.raises(ValueError, match="Choose from: a, b, c"):
        chosen("method", "d", "abc")


def test_the_parameter_beats_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("DIFFOT_DATA", str(tmp_path / "one"))
    assert data_folder().name == "one"
    assert data_folder(tmp_path / "two").name == "two"


def test_exponents_that_yaml_left_as_text_become_numbers(tmp_path):
    given = yaml.safe_load(
        "{settings: {rate: 1e-3, eps: [1E2, 1], kind: row}, tau: 5e-1, task: 1e3}"
    )
    config = Config(HistoryManager={"enabled": False})
    shell = InteractiveShell.instance(config=config, ipython_dir=str(tmp_path))
    try:
        cells = (
            'settings = {}\ntau = 1.0\ntask = ""',
            translate_parameters("python3", "python", given),
        )
        for cell in (*cells, CHECK):
            shell.run_cell(cell, store_history=True).raise_error()
        found = [shell.user_ns[name] for name in given]
    finally:
        shell.cleanup()
        InteractiveShell.clear_instance()
    assert found == [{"rate": 0.001, "eps": [100, 1], "kind": "row"}, 0.5, "1e3"]
