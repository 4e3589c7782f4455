"""Loading and saving a chat, so that nothing in it or in the file is lost unasked."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.files import check_outputs, is_stream, write_whole
from jiuzhang_cli.text.messages import Message
from jiuzhang_cli.text.request import TextRequest
from jiuzhang_cli.text_input import read_json


class ChatFile:
    """Where a chat came from and was saved.

    A request keeps only what the model reads. The file is kept as written too, so that a save gives back the rest, such
    as a message's `id` or a saved request's options.
    """

    def __init__(self, keywords: dict[str, Any]) -> None:
        """Make the request from the command line's `keywords`, which win over those in the `messages` file."""
        self.loaded: Any = []
        self.own_files: dict[Path, Any] = {}  # each file of this conversation, as it was last read or written
        if "messages" in keywords:
            path = Path(keywords["messages"])
            self.loaded = self.own_files[path.resolve()] = read_json(path)
            if is_stream(path):  # it cannot be read again
                keywords = keywords | {"messages": self.loaded}
        self.request = TextRequest(**keywords)

    @classmethod
    def load(cls, path: Path, keywords: dict[str, Any]) -> "ChatFile":
        """Open a file in the middle of a chat. The command line's system text stays, and the file may repeat it."""
        system = keywords.get("system")
        file = cls(keywords | {"system": None, "messages": path.absolute()})
        opening = file.request.chat[0]
        if opening["role"] != "system":
            file.request = replace(file.request, system=system)
        elif system not in (None, opening["content"]):
            raise UsageError(f"{path} has a system message other than `system`. To use it, start with `messages`.")
        return file

    def forget_files(self) -> None:
        """Start another conversation, which may not replace the earlier one's files."""
        self.own_files.clear()

    def save(self, messages: list[Message], path: Path, overwrite: bool) -> None:
        """Write the conversation. Only with `overwrite` may it take the place of another one."""
        if not messages:
            raise UsageError("There is nothing to save yet.")
        check_outputs([path])
        content = self._as_written(messages)
        if path.is_file() and path.stat().st_size:
            earlier = _conversation_in(path)
            is_continued = isinstance(content, list) and content[: len(earlier)] == earlier
            if not (overwrite or is_continued or earlier == self.own_files.get(path.resolve())):
                raise UsageError(f"{path} holds another conversation. Name another file, or replace it with /save!")
        write_whole(path, json.dumps(content, ensure_ascii=False, indent=1).encode() + b"\n")
        self.own_files[path.resolve()] = content

    def _as_written(self, messages: list[Message]) -> Any:
        """Give each loaded message that is still there its original form, inside any request that held it."""
        body = self.loaded if isinstance(self.loaded, dict) else {}
        originals = body.get("messages", self.loaded)
        written = list(messages)
        first = 0 if self.request.system is None else 1
        loaded_pairs = zip(self.request.messages or (), originals, strict=True)
        for index, (as_read, original) in enumerate(loaded_pairs, first):
            if messages[index : index + 1] != [as_read]:
                break
            written[index] = original
        if not body:
            return written
        if body.get("system") is None:
            return body | {"messages": written}
        if len(written) == 1:  # a request must have a message
            return body | {"system": None, "messages": written}
        is_overridden = TextRequest.from_keywords({"messages": body}).system != self.request.system
        system = self.request.system if is_overridden else body["system"]
        return body | {"system": system, "messages": written[1:]}


def _conversation_in(path: Path) -> Any:
    """Read a file that is about to be replaced. A slip of the finger must not cost a file of another kind."""
    try:
        content = read_json(path.absolute())
        TextRequest.from_keywords({"messages": path.absolute()})
    except UsageError as error:
        raise UsageError(f"{path} holds something other than a conversation. Name another file.") from error
    return content
