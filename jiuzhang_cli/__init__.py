"""Jiuzhang: a glass-box inference engine."""

__version__ = "0.1.0"
