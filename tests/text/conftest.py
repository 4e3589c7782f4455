import pytest

from jiuzhang_cli.text import drafting, lookahead


@pytest.fixture
def reckless(monkeypatch):
    """Every guess is checked, and one token is enough to guess from, so that random weights meet hits and misses."""
    monkeypatch.setattr(lookahead, "NGRAM", 1)
    monkeypatch.setattr(lookahead, "LEAST_HIT_RATE", 0)
    monkeypatch.setattr(lookahead.Costs, "rate", 0)
    monkeypatch.setattr(drafting, "READING_SHARE", 0)
