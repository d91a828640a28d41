import pytest


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    """Trainers write where they run."""
    monkeypatch.chdir(tmp_path)
