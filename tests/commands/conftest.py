from tests.training.conftest import empty_working_directory  # noqa: F401
