from tests.training.conftest import _seeded  # noqa: F401
