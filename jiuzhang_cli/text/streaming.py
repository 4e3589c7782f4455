"""From tokens to text that is safe to print at once."""

from collections.abc import Callable, Mapping, Sequence

from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer
from jiuzhang_cli.text.thinking import Parts, Thinking, possible_start

HALF_A_CHARACTER = "\ufffd"
# A token's text can depend on what precedes it (a leading space does), so a few earlier ones are decoded with it.
CONTEXT_TOKENS = 4
# Decoded text never holds a surrogate, so those can stand for control tokens.
FIRST_SURROGATE = 0xD800


class Detokeniser:
    """Holds tokens back until they make whole characters."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int]) -> None:
        self.decode = decode
        self.settled = list(prompt[-CONTEXT_TOKENS:])
        self.pending: list[int] = []

    def add(self, token: int) -> str:
        self.pending.append(token)
        text = self._pending_text()
        if not text or text.endswith(HALF_A_CHARACTER):
            return ""
        self.settled = self.pending
        self.pending = []
        return text

    def flush(self) -> str:
        return self._pending_text().rstrip(HALF_A_CHARACTER)

    def _pending_text(self) -> str:
        known = self.decode(self.settled)
        whole = self.decode(self.settled + self.pending)
        # A decoder that meets one bad byte may spoil the whole run of bytes, the settled ones included.
        return whole.removeprefix(known) if whole.startswith(known) else self.decode(self.pending)


class StopFilter:
    """Holds text back while it might be the start of a stop string, and drops everything from the first one on."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops = stops
        self.held = ""
        self.found: str | None = None  # the stop string that came

    def add(self, text: str, is_last: bool) -> str:
        text = self.held + text
        found = [(text.index(stop), stop) for stop in self.stops if stop in text]
        if found:
            start, self.found = min(found)
            self.held = ""
            return text[:start]
        cut = len(text) if is_last else possible_start(text, self.stops)
        self.held = text[cut:]
        return text[:cut]


class OpeningFilter:
    """Ends the text where a tool call opens. Whitespace is held back too, since none is kept before a call.

    A mark that the vocabulary has is among the `tokens`, and its spelling in other tokens stays text.
    """

    def __init__(self, tokens: Mapping[int, str], anywhere: Sequence[str], at_start: Sequence[str]) -> None:
        self.tokens = tokens
        self.anywhere = anywhere
        self.at_start = at_start  # these open a call only before any other text
        self.held = ""
        self.opened: tuple[str, str] | None = None  # the opening, and any text after it

    def add(self, text: str, is_last: bool, token: int | None = None) -> str:
        """Give the text that is no part of a call. A `token` is one of the marks, which comes after the text."""
        text = self.held + text
        start = len(text) - len(text.lstrip())
        found = [(start, opening) for opening in self.at_start if text.startswith(opening, start)]
        found += [(text.index(opening), opening) for opening in self.anywhere if opening in text]
        if found or token is not None:
            cut, opening = min(found) if token is None else (len(text), self.tokens[token])
            self.opened = opening, text[cut + len(opening) :]
            return text[:cut].rstrip()
        self.at_start = [opening for opening in self.at_start if opening.startswith(text[start:])]
        certain = "" if self.at_start else text[: possible_start(text, self.anywhere)].rstrip()
        self.held = "" if is_last else text[len(certain) :]
        return text if is_last else certain


class TextStream:
    """The text of one answer, up to its first stop string or tool call.

    A stop string binds the answer, and not the reasoning or a call, unless it spells a mark or a control token.
    Control tokens have no text, so one that a stop string spells passes through the filter as a stand-in character.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        continued: Sequence[int],
        stops: Sequence[str],
        thinking: Thinking | None = None,
        openings: OpeningFilter | None = None,
    ) -> None:
        """Start an answer's text. `continued` are the tokens of the text that the answer goes on from."""
        marks = thinking.marks if thinking else ()
        controls = tokenizer.control_ids if tokenizer else frozenset()
        decode = tokenizer.decode if tokenizer else lambda ids, skip_special_tokens=True: ""
        self.thinking = thinking
        self.openings = openings
        self.detokeniser = Detokeniser(decode, [token for token in continued if token not in controls])
        self.stand_ins: dict[int, str] = {}
        self.spellings: dict[int, str] = {}  # of the control tokens that start a mark, which keep theirs
        respelled = list(stops)
        may_be_spelled = controls if stops or marks else ()  # some models have thousands, so they are not always read
        for token in may_be_spelled:
            spelling = decode([token], False)
            if spelling and not decode([token]) and any(mark.startswith(spelling) for mark in marks):
                self.spellings[token] = spelling
            elif spelling and any(spelling in stop for stop in stops):
                self.stand_ins[token] = chr(FIRST_SURROGATE + len(self.stand_ins))
                respelled = [stop.replace(spelling, self.stand_ins[token]) for stop in respelled]
        plain = [stop for stop in stops if stop in respelled and not any(mark in stop for mark in marks)]
        plain = plain if marks or openings else []
        self.whole_filter = StopFilter(list({*stops, *respelled} - {*plain}))
        self.answer_filter = StopFilter(plain)
        self.as_given = dict(zip(respelled, stops, strict=True))
        self.removals = dict.fromkeys(map(ord, self.stand_ins.values()))

    @property
    def stop_string(self) -> str | None:
        """Return the stop string that has ended the text, if any has."""
        found = self.answer_filter.found or self.whole_filter.found
        return found and self.as_given.get(found, found)

    def add(self, token: int | None, is_last: bool) -> Parts:
        """Give the text that has become certain, which may be none. An end token is given as None."""
        text = ""
        mark = token if self.openings and token in self.openings.tokens and not self._is_reasoning else None
        is_last |= mark is not None
        if token is not None and mark is None:
            text = self.detokeniser.add(token) + self.stand_ins.get(token, "") + self.spellings.get(token, "")
        if is_last:
            text += self.detokeniser.flush()
        text = self.whole_filter.add(text, is_last).translate(self.removals)
        is_last |= bool(self.whole_filter.found)
        parts = self.thinking.add(text, is_last, token) if self.thinking else Parts(answer=text)
        answer = parts.answer
        if self.openings:
            answer = self.openings.add(answer, is_last, mark)
        return parts._replace(answer=self.answer_filter.add(answer, is_last or bool(self.opened)))

    @property
    def opened(self) -> tuple[str, str] | None:
        """Return the opening of the call that has ended the text, if one has, and any text after that."""
        return next((part.opened for part in (self.openings, self.thinking) if part and part.opened), None)

    @property
    def _is_reasoning(self) -> bool:
        return self.thinking is not None and self.thinking.phase == "reasoning"

    def text_of(self, token: int) -> str:
        """Give what the token reads as by itself. Nothing is added."""
        return self.detokeniser.decode([token])
