import pytest


@pytest.fixture(autouse=True)
def _seeded():
    """Or a test on its examples' own values would differ from run to run."""
    pytest.importorskip("torch").manual_seed(0)
