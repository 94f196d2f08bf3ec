import pytest
from warmgraph.kg.endpoint import history


@pytest.fixture
def indexed(monkeypatch):
    """Even the shortest history is read from the index on disk."""
    monkeypatch.setattr(history, "SHORT_JOURNAL_BYTES", 0)


@pytest.fixture(params=["journal", pytest.param("index", marks=pytest.mark.slow)])
def either_way(request):
    if request.param == "index":
        request.getfixturevalue("indexed")
