import functools

import pytest

from tests.pipelines.tiny import create_pipeline


@pytest.fixture(scope="session")
def save_pipeline(tmp_path_factory):
    """Return a function that gives the directory of a family's tiny pipeline, which must not be modified."""

    @functools.cache
    def save(family):
        create_pipeline(family).save_pretrained(directory := tmp_path_factory.mktemp(family))
        return directory

    return save
