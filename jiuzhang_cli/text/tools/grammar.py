"""Writing llguidance's grammar for the calls of some tools, in one family's format.

Objects and arrays get rules of our own, since two families do not spell them as JSON, and since llguidance's own rules
demand keys in the schema's order. A model that skips a key could then never give it.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.text.schemas.branches import JSON_TYPES, branches
from jiuzhang_cli.text.schemas.guard import GRAMMAR_OPTIONS, loosened
from jiuzhang_cli.text.schemas.reading import Schema
from jiuzhang_cli.text.tools.formats import (
    ID,
    ID_PATTERN,
    MARK,
    PYTHON_WORDS,
    QUOTE,
    TAG_CLOSING,
    TAG_OPENING,
    CallFormat,
)

TRACKED_KEYS = 64  # a rule's parameter has a bit for each key that has come
LARGEST_COUNT = 100_000  # a larger bound on a length is left to the validator
ANYTHING = "(?s:.*)"
ASCII_CLASSES = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}  # as JSON Schema means them
# llguidance knows these formats only inside JSON's quotes.
DATE = r"[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
LEAP_DAY = r"([1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)-02-29"
TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
STRING_FORMATS = {
    "date": f"{DATE}|{LEAP_DAY}",
    "time": TIME,
    "date-time": f"({DATE}|{LEAP_DAY})T{TIME}",
    "email": r"[^@\s]+@[^@\s]+",
    "ipv4": rf"{OCTET}(\.{OCTET}){{3}}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
# In JSON, an object with any of these is better served by llguidance's own rules.
RULES_FOR_KEYS = ("patternProperties", "maxProperties", "minProperties")


def call_grammar(
    form: CallFormat,
    schemas: Mapping[str, Schema],
    marks: Mapping[str, int],
    is_sound: Callable[[str], bool] | None = None,
) -> str:
    """Write the Lark grammar of an answer's calls. `schemas` are plain, by tool, and `marks` are tokens, by spelling.

    Given `is_sound`, which tries a grammar, this leaves out each constraint that llguidance refuses.
    """
    rules = Rules(marks, is_sound)
    middle = rules.one_of(form.before_arguments)
    named = []
    for name, schema in schemas.items():
        try:
            arguments = WRITERS[form.spelling](rules, schema.get("$defs", {})).arguments(schema)
        except UsageError as error:
            raise UsageError(f"The tool {name} cannot be called: {error}") from error
        named.append(f"{quoted(name)} {middle} {arguments}")
    call = rules.add(f"{rules.one_of(form.before_name)} {rules.add(' | '.join(named))} {rules.one_of(form.closing)}")
    opening = rules.one_of([form.opening, ""] if form.may_skip_opening else [form.opening])
    space = r"/\s{1,2}/?"
    further = f"({space} {rules.fixed(form.next_opening)} {call})*" if form.next_opening else ""
    return "\n".join([f"start: {opening} {call} {further} {rules.fixed(form.ending)} {space}", *rules.lines])


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    """Write a regular expression between slashes."""
    escapes = {"/": r"\/", "\n": r"\n"}
    return "/" + re.sub(r"\\.|[/\n]", lambda match: escapes.get(match[0], match[0]), pattern) + "/"


class Rules:
    """A grammar as it is being written. Each method gives a name or an expression to use in other rules."""

    def __init__(self, marks: Mapping[str, int], is_sound: Callable[[str], bool] | None) -> None:
        self.marks = marks
        self.is_sound = is_sound
        self.lines: list[str] = []
        self._names: dict[str, str] = {}  # by body
        self._count = 0

    def new_name(self, stem: str = "r") -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def add(self, body: str, stem: str = "r") -> str:
        if stem + body not in self._names:
            name = self._names[stem + body] = self.new_name(stem)
            self.lines.append(f"{name}: {body}")
        return self._names[stem + body]

    def terminal(self, body: str) -> str:
        return self.add(body, "T")

    def fixed(self, text: str) -> str:
        """Match one of the format's own texts, in which a mark is its token if the vocabulary has one."""
        parts = [""]
        for piece in MARK.split(text):
            if piece in self.marks:
                parts += [f"<[{self.marks[piece]}]>", ""]
            else:
                parts[-1] += piece
        parts[::2] = [f" /{ID_PATTERN}/ ".join(map(quoted, part.split(ID))) for part in parts[::2]]
        return " ".join(parts)

    def one_of(self, texts: Iterable[str]) -> str:
        return self.add(" | ".join(map(self.fixed, dict.fromkeys(texts))))

    def enclosed(self, opening: str, content: str, closing: str) -> str:
        """Match a terminal between marks. A closing mark that is only text joins it, or the lexer would run past."""
        if closing in self.marks:
            return f"{self.fixed(opening)} {self.terminal(content)} {self.fixed(closing)}"
        return self.terminal(f"{quoted(opening)} ({content}) {quoted(closing)}")

    def strictest(self, *bodies: Callable[[], str], stem: str = "r") -> str:
        """Write the first of these that llguidance takes, or else the last."""
        for write in bodies[:-1]:
            if not self.is_sound or self.is_sound(f"start: {stem}\n{stem}: {write()}"):
                return write()
        return bodies[-1]()


class Member(NamedTuple):
    """One way for an object to go on."""

    rule: str
    is_required: bool = False
    is_listed: bool = True  # if not, its key is the model's own, and it may come again


class JsonWriter:
    """Writes the rules for one tool's arguments."""

    separator = ", "

    def __init__(self, rules: Rules, definitions: Schema) -> None:
        self.rules = rules
        self.definitions = definitions
        self._names: dict[str, str | None] = {}  # by schema, so that one which holds itself comes to an end

    def arguments(self, schema: Schema) -> str:
        objects = [branch for branch in branches(schema, self.definitions) if branch["type"] == "object"]
        if not objects:
            raise UsageError("its parameters allow no object.")
        for branch in objects:
            if branch.get("properties") == {} and not branch.get("required"):  # a tool that takes no arguments
                branch.setdefault("additionalProperties", False)
        return self.rules.add(" | ".join(map(self.object, objects)))

    def value(self, schema: Any) -> str | None:
        """Name the rule for a schema's values, or give None if it has none."""
        key = json.dumps(schema)
        if key not in self._names:
            found = [branch for branch in branches(schema, self.definitions) if self.can_spell(branch)]
            name = self._names[key] = self.rules.new_name() if found else None
            if found:
                body = " | ".join(map(self.branch, found))
                self.rules.lines.append(f"{name}: {body}")
        return self._names[key]

    def can_spell(self, branch: Schema) -> bool:
        return True

    def branch(self, branch: Schema) -> str:
        if "const" in branch:
            return quoted(json.dumps(branch["const"], ensure_ascii=False))
        if branch["type"] == "object":
            return self.object(branch)
        return self.array(branch) if branch["type"] == "array" else self.json(branch)

    def json(self, branch: Schema) -> str:
        """Leave a value to llguidance's own rules."""
        if "$ref" in json.dumps(branch):
            branch = branch | {"$defs": self.definitions}

        def written(schema: Schema) -> str:
            return f"%json {json.dumps(schema | {'x-guidance': GRAMMAR_OPTIONS}, ensure_ascii=False)}"

        bare = {"type": branch["type"]}
        tried = (lambda: written(branch), lambda: written(loosened(branch, "")), lambda: written(bare))
        return self.rules.add(self.rules.strictest(*tried))

    def array(self, branch: Schema) -> str:
        fewest = branch.get("minItems", 0)
        most = branch.get("maxItems", LARGEST_COUNT)
        rest = self.value(branch.get("items", True))
        first = [self.value(item) for item in branch.get("prefixItems", ())] or [rest]
        if None in first:
            most = min(most, first.index(None))
        separator = quoted(self.separator)
        tail = '""'
        if rest and most > len(first):
            limit = most - len(first) if most < LARGEST_COUNT else ""
            tail = f"({separator} {rest}){{{max(fewest - len(first), 0)},{limit}}}"
        for index, item in reversed(list(enumerate(first[:most]))):
            tail = self.rules.add(f"{separator if index else ''} {item} {tail}") + ("" if index < fewest else "?")
        return f'"[" {tail} "]"'

    def object(self, branch: Schema) -> str:
        if branch.keys() & RULES_FOR_KEYS:
            return self.json(branch)
        if len(branch.get("required", ())) > TRACKED_KEYS:  # in the schema's order, any number can be demanded
            is_closed = set(branch["required"]) <= set(branch.get("properties", ()))
            return self.json({"additionalProperties": not is_closed} | branch)
        return f'"{{" {self.members(branch)} "}}"'

    def member(self, key: str, schema: Any) -> str | None:
        value = self.value(schema)
        return value and f"{quoted(json.dumps(key, ensure_ascii=False) + ': ')} {value}"

    def free_member(self, keys: str, schema: Any) -> str | None:
        """Write a member whose key is any that the terminal `keys` matches."""
        value = self.value(schema)
        key = self.rules.terminal(rf'"\"" (({keys}) & /[^"\\\x00-\x1f]*/) "\": "')
        return value and f"{key} {value}"

    def members(self, branch: Schema) -> str:
        """Match an object's members in any order, with each listed key once at most, and the required ones for sure."""
        members = sorted(self._members(branch), key=lambda member: not member.is_required)
        if not members:
            return '""'
        required = min(sum(member.is_required for member in members), TRACKED_KEYS)
        rest = self.rules.new_name()
        firsts = [] if required or branch.get("minProperties") else ['""']
        laters = [f'"" %if is_ones([0:{required}])' if required else '""']
        for bit, member in enumerate(members):
            if member.is_listed and bit < TRACKED_KEYS:
                firsts.append(f"{member.rule} {rest}::{1 << bit:#x}")
                laters.append(f"{quoted(self.separator)} {member.rule} {rest}::set_bit({bit}) %if bit_clear({bit})")
            else:
                firsts.append(f"{member.rule} {rest}::0x0")
                laters.append(f"{quoted(self.separator)} {member.rule} {rest}::_")
        self.rules.lines.append(f"{rest}::_ : " + " | ".join(laters))
        return self.rules.add(" | ".join(firsts))

    def _members(self, branch: Schema) -> list[Member]:
        required = branch.get("required", ())
        others = branch.get("additionalProperties", True)
        listed = branch.get("properties", {})
        listed = listed | {key: others for key in required if key not in listed}
        members = []
        for key, schema in listed.items():
            if rule := self.member(key, schema):
                members.append(Member(self.rules.add(rule), key in required))
            elif key in required:
                raise UsageError(f"no value fits its required {key[:40]!r}.")
        free = [(self.matching(pattern), schema) for pattern, schema in branch.get("patternProperties", {}).items()]
        if not free and ("additionalProperties" in branch or not listed):  # else a tool has no use for other keys
            free = [(regex(ANYTHING), others)]
        unlisted = f" & ~({' | '.join(map(quoted, listed))})" if listed else ""
        free_rules = [self.free_member(keys + unlisted, schema) for keys, schema in free]
        return members + [Member(self.rules.add(rule), is_listed=False) for rule in free_rules if rule]

    def matching(self, pattern: str) -> str:
        """Write a terminal for texts in which a schema's pattern is found."""
        inner, ends = re.subn(r"(?<!\\)\$\Z", "", pattern.removeprefix("^"))
        inner = re.sub(r"\\.", lambda escape: ASCII_CLASSES.get(escape[0], escape[0]), inner)
        whole = f"{'' if pattern.startswith('^') else ANYTHING}(?:{inner}){'' if ends else ANYTHING}"
        return self.rules.strictest(lambda: regex(whole), lambda: regex(ANYTHING), stem="T")

    def raw_text(self, branch: Schema, closing: str) -> str:
        """Write a terminal for a string that stands unescaped before a closing mark."""
        if "const" in branch:
            return quoted(branch["const"])
        most = branch.get("maxLength", LARGEST_COUNT)
        parts = [f"/(?s:.{{{branch.get('minLength', 0)},{most if most < LARGEST_COUNT else ''}}})/"]
        if "pattern" in branch:
            parts.append(self.matching(branch["pattern"]))
        if branch.get("format") in STRING_FORMATS:
            parts.append(regex(STRING_FORMATS[branch["format"]]))
        return " & ".join([*parts, f"~({regex(ANYTHING)} {quoted(closing)} {regex(ANYTHING)})"])


class BareKeyWriter(JsonWriter):
    """The spelling with bare keys: JSON with no spaces, keys without quotes, and unescaped strings between marks."""

    separator = ","
    bare_key = r'[^:,{}\[\]<"\s][^:,{}\[\]<"\n]*'

    def can_spell(self, branch: Schema) -> bool:
        return QUOTE not in str(branch.get("const"))

    def branch(self, branch: Schema) -> str:
        if branch["type"] == "string":
            return self.rules.enclosed(QUOTE, self.raw_text(branch, QUOTE), QUOTE)
        return super().branch(branch)

    def object(self, branch: Schema) -> str:
        return f'"{{" {self.members(branch)} "}}"'

    def member(self, key: str, schema: Any) -> str | None:
        value = self.value(schema)
        if re.fullmatch(self.bare_key, key):
            return value and f"{quoted(key + ':')} {value}"
        quoted_key = self.value({"const": key})
        return value and quoted_key and f'{quoted_key} ":" {value}'

    def free_member(self, keys: str, schema: Any) -> str | None:
        value = self.value(schema)
        key = self.rules.terminal(f'(({keys}) & {regex(self.bare_key)}) ":"')
        return value and f"{key} {value}"


class TagWriter(JsonWriter):
    """The spelling with tags: each argument between tags, a string unescaped and any other value as JSON."""

    separator = ""

    def __init__(self, rules: Rules, definitions: Schema) -> None:
        super().__init__(rules, definitions)
        self.inner = JsonWriter(rules, definitions)

    def can_spell(self, branch: Schema) -> bool:
        return TAG_CLOSING not in str(branch.get("const"))

    def branch(self, branch: Schema) -> str:
        if branch["type"] == "string":
            is_free = branch.keys().isdisjoint(("const", "minLength", "maxLength", "pattern", "format"))
            line_end = "" if is_free else r' "\n"'  # a free string takes it in, so the model may leave it out
            return self.rules.enclosed("", f"({self.raw_text(branch, TAG_CLOSING)}){line_end}", TAG_CLOSING)
        words = [
            quoted(word)
            for word, value in PYTHON_WORDS.items()
            if branch["type"] == JSON_TYPES[type(value)] and branch.get("const", value) is value
        ]
        return rf'({" | ".join([self.inner.branch(branch), *words])}) "\n" {self.rules.fixed(TAG_CLOSING)}'

    def object(self, branch: Schema) -> str:
        return self.members(branch)

    def member(self, key: str, schema: Any) -> str | None:
        value = self.value(schema)
        tag = quoted(f"{TAG_OPENING}{key}>\n")
        return value and rf'{tag} {value} "\n"'

    def free_member(self, keys: str, schema: Any) -> str | None:
        value = self.value(schema)
        tag = self.rules.terminal(rf'{quoted(TAG_OPENING)} (({keys}) & /[^<>\n]+/) ">\n"')
        return value and rf'{tag} {value} "\n"'


WRITERS = {"json": JsonWriter, "bare keys": BareKeyWriter, "tags": TagWriter}
