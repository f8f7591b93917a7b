import pytest

from hlopass.pipeline import _registry


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    """The passes that a test defines are forgotten after it."""
    _registry.all_passes()
    monkeypatch.setattr(_registry, "_DEFINED", dict(_registry._DEFINED))
