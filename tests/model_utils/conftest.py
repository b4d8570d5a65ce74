from tests.training.conftest import _seeded, batch, make_network  # noqa: F401
