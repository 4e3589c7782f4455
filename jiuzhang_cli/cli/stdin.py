"""Text on stdin, which is the prompt or joins it."""

import os
import select
import stat
import sys

from jiuzhang_cli.errors import Note, UsageError
from jiuzhang_cli.text_input import STDIN, read_text

SILENT_SECONDS = 3


def read_prompt() -> str:
    """Read a prompt from stdin, without the line ends that editors and `echo` leave at its end."""
    return read_text(STDIN, if_no_stdin="Give a PROMPT, or pipe one in.").rstrip("\n")


class OptionalStdin:
    """Stdin for a command that has a prompt already, and must neither drop piped text nor hang where none comes."""

    def __init__(self, note: Note) -> None:
        self.note = note
        self.was_left = False

    def read(self) -> str:
        """Read stdin if it is a pipe, or a file at its start. A `while read` loop over a file thus keeps its lines."""
        if sys.stdin is None or sys.stdin.closed:
            return ""
        descriptor = sys.stdin.fileno()
        mode = os.fstat(descriptor).st_mode
        if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):  # some programs start their children on sockets
            self.was_left = not _becomes_readable(SILENT_SECONDS)
            if self.was_left:
                self.note(f"Nothing came on stdin in {SILENT_SECONDS} seconds, so it was left. --no-stdin skips this.")
                return ""
        elif not stat.S_ISREG(mode) or os.lseek(descriptor, 0, os.SEEK_CUR) > 0:
            return ""
        text = read_prompt()
        return text if text.strip() else ""

    def check_nothing_came(self) -> None:
        """Fail if text came too late, as an answer that left it out must not pass for a good one."""
        if self.was_left and _becomes_readable(0) and os.read(sys.stdin.fileno(), 4096).strip():
            raise UsageError(
                "Text came on stdin too late to join the prompt, so the answer leaves it out. "
                "Save it to a file first, and give that with < FILE."
            )


def _becomes_readable(seconds: float) -> bool:
    """Wait this long for stdin to have data or to be closed by its writer, and tell whether it did."""
    readable, _, _ = select.select([sys.stdin], [], [], seconds)
    return bool(readable)
