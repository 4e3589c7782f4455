"""Trying a long grammar in a process of its own, where it can be stopped.

llguidance builds a grammar in native code that nothing interrupts, and its time can grow far faster than the schema:
300 patterns for keys take seconds, and 2,000 would hold up a server's other answers for many minutes.
"""

import signal
import subprocess
import sys
from functools import lru_cache

from jiuzhang_cli.time_limit import LimitExceeded

MOST_SECONDS = 2  # of CPU time
LONGEST_UNTRIED = 2000  # characters, which spares ordinary schemas the start of a process
PROGRAM = """
import resource, sys
import llguidance
resource.setrlimit(resource.RLIMIT_CPU, (int(sys.argv[1]),) * 2)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
llguidance.LLMatcher.validate_grammar(sys.stdin.buffer.read().decode())
"""


def refuse_if_slow(grammar: str) -> None:
    if len(grammar) > LONGEST_UNTRIED and _is_slow(grammar):
        raise LimitExceeded(f"its grammar takes more than {MOST_SECONDS} seconds to build")


@lru_cache(16)
def _is_slow(grammar: str) -> bool:
    command = [sys.executable, "-P", "-c", PROGRAM, str(MOST_SECONDS)]  # -P keeps the current folder off the path
    finished = subprocess.run(command, input=grammar.encode(), capture_output=True)
    return -finished.returncode in (signal.SIGXCPU, signal.SIGKILL)
