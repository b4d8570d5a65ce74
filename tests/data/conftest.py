from functools import partial
from pathlib import Path

import pytest

from tests.data.files import write_directory, write_zip


@pytest.fixture(params=[write_directory, write_zip])
def store(request, tmp_path):
    """Keeps {name: bytes} as a directory or as a zip, and returns its path."""
    return partial(request.param, tmp_path)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(directory))
    return directory


def pytest_collection_modifyitems(items):
    # A warning about the data is a result, so a test must expect it.
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.filterwarnings("error::UserWarning:diffperf"))
