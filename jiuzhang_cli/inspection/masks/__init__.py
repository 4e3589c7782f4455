"""Showing, explaining and comparing attention masks."""
