"""Finding the smallest memory budget that a command accepts."""

import re

from jiuzhang_cli.units import parse_bytes


def least(stderr):
    """Give the need that a refusal states, rounded up."""
    figure, unit = re.search(r"at least ([\d.]+) (\w+)", stderr).groups()
    return parse_bytes(f"{float(figure) + (0.05 if '.' in figure else 0.5):.2f}{unit}")


def tightest(jz, *command):
    refusal = jz(*command, "--max-memory", "1kB")
    refusal.refuses(4, "needs", "allows 1.0 kB")
    return ["--max-memory", f"{least(refusal.stderr)}B"]
