import pytest

from jiuzhang_cli.text import lookahead


@pytest.fixture
def reckless(monkeypatch):
    """Every guess is checked, and one token is enough to guess from, so that random weights meet hits and misses."""
    monkeypatch.setattr(lookahead, "NGRAM", 1)
    monkeypatch.setattr(lookahead, "DRAFT_LENGTHS", {7: 0.3, 3: 0.1, 1: 0})
