"""--schema. The model's weights are random, so only the constraint can make its output valid."""

import enum
import json
import random
import socket
from pathlib import Path
from typing import Annotated

import jsonschema
import pydantic
import pytest

import jiuzhang_cli
from jiuzhang_cli.errors import RunError, UsageError
from jiuzhang_cli.text.schemas import guard, validation
from jiuzhang_cli.text.schemas.drafts import PlainSchema
from tests.helpers.processes import INPUTS

SCHEMA = {
    "type": "object",
    "properties": {
        "名字": {"type": "string", "maxLength": 6},
        "depth": {"type": "integer", "minimum": 1, "maximum": 99},
        "tags": {"type": "array", "items": {"enum": ["ice", "reed"]}, "maxItems": 2},
    },
    "required": ["名字", "depth", "tags"],
    "additionalProperties": False,
}


def saved(name):
    return json.loads((INPUTS / f"{name}.schema.json").read_text())


@pytest.fixture
def gen(jz, llama):
    def run(schema, *options):
        Path("schema.json").write_text(json.dumps(schema, indent=2, ensure_ascii=False), "utf-8-sig", newline="\r\n")
        return jz("gen-text", "hi", "-m", llama, "--schema", "schema.json", *options)

    return run


@pytest.mark.parametrize("schema", [SCHEMA, {"type": "integer", "minimum": 0, "maximum": 500}, {"const": "\ufffd"}])
@pytest.mark.parametrize(
    "options", [[], ["--temperature", 3], ["--top-k", 3, "--top-p", 0.5, "--repetition-penalty", 2]]
)
def test_the_answer_fits_the_schema(gen, schema, options):
    for seed in range(4):
        jsonschema.validate(gen(schema, "--seed", seed, *options).json, schema)


@pytest.mark.parametrize(
    "schema",
    [
        {"const": "<|im_end|>"},
        {"enum": [{"池<|im_start|>": 1}]},
        {"type": "string", "pattern": r"^<\|im_end\|>$"},
    ],
)
def test_a_schema_may_spell_a_control_token(gen, schema):
    jsonschema.validate(gen(schema).json, schema)


def test_a_schema_with_too_many_optional_properties_says_so(gen):
    def with_flags(count):
        return {"type": "object", "properties": {f"k{n}": {"type": "boolean"} for n in range(count)}}

    assert "too many" not in gen(with_flags(450), "-n", 20).stderr
    outcome = gen(with_flags(550), "-n", 20)
    assert outcome.code == 2 and "optional properties" in outcome.stderr


def test_cut_json_is_a_failure_and_no_file(gen):
    gen(SCHEMA, "-n", 5, "-o", "out.json").refuses(4, "cut short", "-n")
    assert not Path("out.json").exists() and gen(SCHEMA, "-n", 5).code == 4


@pytest.mark.parametrize(
    ("schema", "word"),
    [
        ([], "JSON Schema"),
        ({"type": "nonsense"}, "type"),
        ({"propertyNames": {"$ref": 7}}, "$ref"),
        ({"$ref": "#"}, "$ref"),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"$ref": "#/$defs/a"}}}, "$ref"),
        ({"$dynamicAnchor": "a", "items": {"$id": "b", "$dynamicAnchor": "a", "$dynamicRef": "#a"}}, "$dynamicRef"),
        ({"type": "object", "requried": ["a"]}, "Did you mean required"),
        ({"type": "object", "additional_properties": False}, "Did you mean additionalProperties"),
        ({"type": "array", "item": {"type": "null"}}, "Did you mean items"),
        ({"type": "array", "items": {"ref": "#"}}, "Did you mean $ref"),
        ({"$ref": "#/nowhere"}, "cannot be enforced"),
        (saved("wrapped") | {"required": ["x"]}, "'required' beside"),
        (saved("shorthand"), "no JSON Schema keyword"),
        ({"title": "string", "description": "string"}, "no JSON Schema keyword"),
        ({"type": "object", "properties": {"a": {"type": "string", "maxlength": 3}}}, "Did you mean maxLength"),
        ({"type": "object", "properties": {"a": "string"}}, "properties.a"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(gen, schema, word):
    gen(schema).refuses(2, word)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: saved("wrapped") | {"schema": inner},
        lambda inner: {"type": "json_schema", "json_schema": {"name": "x", "schema": inner}},
        lambda inner: {"response_format": {"type": "json_schema", "json_schema": {"schema": inner}}},
        lambda inner: {"type": "json_schema", "name": "x", "schema": inner},
        lambda inner: [{"type": "function", "function": {"name": "x", "description": "y", "parameters": inner}}],
        lambda inner: {"name": "x", "input_schema": inner},
    ],
)
def test_the_schema_inside_a_wrapper_is_enforced(gen, wrap):
    assert gen(wrap(SCHEMA)).json == gen(SCHEMA).json


def test_json_that_breaks_its_schema_is_never_a_success(gen):
    gen(saved("bigint"), "--json").refuses(4, "const")
    streamed = gen(saved("bigint"))
    assert streamed.code == 4 and streamed.stdout.endswith(b"2\n")
    repeats = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    gen(repeats, "-o", "out.json").refuses(4, "uniqueItems")
    assert not Path("out.json").exists()


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


SHORT = pydantic.Field(json_schema_extra={"maxLength": 3})


@pytest.mark.parametrize(
    "kind",
    [
        pydantic.UUID4,
        Annotated[Path, SHORT],
        Annotated[bytes, SHORT],
        Annotated[pydantic.SecretStr, SHORT],
        dict[Colour, bool],
        Annotated[set[Colour], pydantic.Field(max_length=1)],
        Annotated[float, pydantic.Field(multiple_of=0.1, ge=0, le=1)],
        Annotated[str, pydantic.Field(pattern=r"^\p{L}{2}$")],
    ],
    ids=["uuid4", "path", "bytes", "secret", "enum keys", "set", "tenths", "letters"],
)
def test_pydantics_schemas_give_what_pydantic_accepts(gen, kind):
    row = pydantic.create_model("Row", value=(kind, ...), __config__={"extra": "forbid"})
    for seed in range(3):
        assert row.model_validate_json(gen(row.model_json_schema(), "--temperature", 2, "--seed", seed).text)


def test_a_remote_reference_is_refused_and_not_fetched(gen):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        address = f"http://127.0.0.1:{server.getsockname()[1]}/a.json"
        assert gen({"const": 1, "not": {"$ref": address}}).code in (2, 4)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_other_endings_are_refused(gen):
    gen(SCHEMA, "--stop", "}").refuses(2, "--stop")


def test_a_pattern_that_only_the_grammar_reads_fails_its_own_row(jz, llama):
    rows = [{"prompt": "a", "schema": {"type": "string", "pattern": pattern}} for pattern in (r"^\u{62}$", "^b$")]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    outcome = jz("gen-text", "-m", llama, "--batch", "rows.jsonl", "--ordered")
    failed, good = map(json.loads, outcome.stdout.splitlines())
    assert outcome.code == 1 and "cannot be checked" in failed["error"] and good["text"] == '"b"'


def test_python_may_write_a_list_as_a_tuple(llama):
    assert jiuzhang_cli.load(llama).generate("a", schema={"enum": (1, 2)}).text in ("1", "2")


@pytest.fixture(scope="module")
def model(llama):
    return jiuzhang_cli.load(llama)


def test_unknown_keywords_are_ignored_with_a_note(gen):
    outcome = gen(saved("remarks"))
    assert outcome.json in ({"on": True}, {"on": False})
    assert "ignored: 'self', 'version'" in outcome.stderr


def test_a_keyword_is_noted_once_for_a_whole_batch(jz, llama):
    Path("rows.txt").write_text("a\nb\nc\n")
    outcome = jz("gen-text", "-m", llama, "--batch", "rows.txt", "--schema", INPUTS / "remarks.schema.json")
    assert outcome.code == 0 and outcome.stderr.count("'version'") == 1


def test_everyday_words_are_not_taken_for_slips(model):
    words = {"note": {}, "cost": 1, "href": "a", "times": 2, "when": {}, "_format": "a", "@type": "a", "types": ["a"]}
    words |= {"readonly": True, "name": "a", "links": [], "enumNames": [], "defaultProperties": [], "extends": "a"}
    words |= {"menu": [], "terms": [], "sites": {}}
    assert model.generate("a", schema={"type": "null", **words}).text == "null"


def draft(number):
    return {"$schema": f"http://json-schema.org/draft-0{number}/schema#"}


def only(rule, **more):
    """Make the schema of an object with just the key a."""
    return {"type": "object", "properties": {"a": rule}, "required": ["a"], "additionalProperties": False, **more}


ONE = {"enum": [1]}
WHOLE = {"type": "integer"}
CLOSED = {"type": "object", "additionalProperties": False}
# Each allows one answer alone.
IN_THE_WILD = {
    "a vendor's $schema": ({"$schema": "http://vendor.example/self-desc#", **ONE}, 1),
    "draft 3's required": (CLOSED | {"properties": {"a": ONE | {"required": True}}, "required": False}, {"a": 1}),
    "draft 3's extends": (draft(3) | WHOLE | {"extends": {"minimum": 5, "maximum": 9}, "divisibleBy": 7}, 7),
    "draft 3's types": (draft(3) | {"type": [ONE], "extends": [{"type": "any"}], "disallow": "string"}, 1),
    "draft 4's bounds": (WHOLE | {"minimum": 1, "exclusiveMinimum": True, "maximum": 2, "exclusiveMaximum": False}, 2),
    "newer bounds in draft 4": (draft(4) | WHOLE | {"exclusiveMinimum": 1, "maximum": 2}, 2),
    "a tuple": ({"type": "array", "items": [ONE, ONE], "additionalItems": False, "minItems": 2.0}, [1, 1]),
    "an id as an anchor": (draft(4) | only({"$ref": "#one"}, definitions={"x": ONE | {"id": "#one"}}), {"a": 1}),
    "generated ids": (only({"$id": "/a", "$ref": "#/$defs/x"}, **{"$id": "a b", "$defs": {"x": ONE}}), {"a": 1}),
    "OpenAPI's components": (only({"$ref": "#/components/Page«a b»"}, components={"Page«a b»": ONE}), {"a": 1}),
    "an unused remote reference": (ONE | {"definitions": {"x": {"$ref": "other.json"}}}, 1),
    "a circle with a sibling": (
        only({"type": "array", "maxItems": 0}, patternProperties={"^b$": {"type": "object", "$ref": "#"}})
        | {"maxProperties": 1},
        {"a": []},
    ),
    "malformed remarks": (ONE | {"examples": "1", "description": None, "deprecated": "soon", "title": 3}, 1),
    "nulls": (ONE | {"format": None, "minimum": None, "properties": [], "required": []}, 1),
    "capitals": (only({"type": "NULL"}, type="OBJECT", required=["a", "a"]), {"a": None}),
    "an unknown format": ({"type": "string", "format": "colour", "maxLength": 0}, ""),
    "a pattern that looks ahead": ({"enum": ["ice"], "pattern": "^(?!x)"}, "ice"),
    "the largest double": ({"type": "number", "maximum": 1.7976931348623157e308, **ONE}, 1),
    "patterns that overlap": (only(ONE, patternProperties={"a": WHOLE, ".": WHOLE}, maxProperties=1), {"a": 1}),
    "a remark named as a wrapper is": (draft(7) | ONE | {"parameters": {"type": "null"}}, 1),
    "an MCP tool": ({"name": "x", "title": "X", "annotations": {}, "inputSchema": ONE}, 1),
    "llama.cpp's format": ({"type": "json_object", "schema": ONE}, 1),
}


@pytest.mark.parametrize(("schema", "answer"), IN_THE_WILD.values(), ids=IN_THE_WILD)
def test_schemas_as_they_are_found_are_enforced(model, schema, answer):
    assert json.loads(model.generate("a", schema=schema).text) == answer


def test_dependencies_are_checked_without_a_draft(model):
    with pytest.raises(RunError, match="'b' is a dependency"):
        model.generate("a", schema=only(ONE, dependencies={"a": ["b"]}))


def is_valid(schema, value):
    try:
        validation.Validator(PlainSchema(schema).schema).check(json.dumps(value))
    except RunError:
        return False
    return True


def test_patterns_for_keys_judge_as_in_the_library():
    draw = random.Random(0)
    rules = [True, False, WHOLE, {"type": "null"}]
    verdicts = []
    for _ in range(200):
        patterns = {pattern: draw.choice(rules) for pattern in draw.sample(["^a", "b$", r"\.", "^$", "a|b"], 2)}
        rest = draw.choice(["additionalProperties", "unevaluatedProperties"])
        schema = {"patternProperties": patterns, rest: draw.choice(rules)}
        value = {key: draw.choice([1, None]) for key in draw.sample(["a", "ab", "a.", "ax", "c|a", "b\n"], 2)}
        verdicts.append(is_valid(schema, value))
        assert verdicts[-1] == jsonschema.Draft202012Validator(schema).is_valid(value), (schema, value)
    assert any(verdicts) and not all(verdicts)


def test_a_pattern_that_hangs_pythons_own_engine_is_answered(gen):
    assert gen(saved("pattern")).json == {"the customers full postal address and phone number?": 1}


def doubling(keyword, last):
    """Forty definitions, each of which refers to the next one twice."""
    levels = {f"d{level}": {keyword: [{"$ref": f"#/$defs/d{level + 1}"}] * 2} for level in range(40)}
    return {"$ref": "#/$defs/d0", "$defs": levels | {"d40": last}}


SLOW = "^(a|aa)+$"
KEY = "a" * 70 + "!"


@pytest.mark.parametrize(
    "schema",
    [
        {"const": KEY, "not": {"pattern": SLOW}},
        {"const": {KEY: 1}, "patternProperties": {SLOW: WHOLE}},
        {"const": {KEY: 1}, "not": {"unevaluatedProperties": False, "patternProperties": {SLOW: WHOLE}}},
        doubling("allOf", ONE),
        doubling("oneOf", ONE),
        doubling("anyOf", ONE | {"not": {}}),
    ],
)
def test_a_check_that_would_take_years_is_stopped(model, monkeypatch, schema):
    monkeypatch.setattr(validation, "MOST_SECONDS", 0.1)
    monkeypatch.setattr(validation, "MOST_MATCH_SECONDS", 0.1)
    with pytest.raises(UsageError, match="too long to check"):
        model.generate("a", schema=schema)


def test_a_circle_that_only_the_validator_follows_is_the_schemas_fault(model):
    with pytest.raises(UsageError, match="leads back to itself"):
        model.generate("a", schema={"const": 1, "not": {"$ref": "#"}})


@pytest.mark.parametrize("pattern", ["((a{30}){30}){30}", "(( {30}){30}){30}", "((a{30})(?#){30})(?#){30}"])
def test_a_pattern_that_would_fill_the_memory_is_refused(model, pattern):
    with pytest.raises(UsageError, match="repeats to more than"):
        model.generate("a", schema={"const": "b", "not": {"pattern": pattern}})


def test_a_grammar_that_would_take_hours_to_build_is_refused_and_a_long_plain_one_is_not(model, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(guard, "MOST_BUILDING_SECONDS", 1)
    slow = {"type": "object", "patternProperties": {f"^k{number}x": WHOLE for number in range(2000)}}
    with pytest.raises(UsageError, match="too large"):
        model.generate("a", schema=slow)
    words = [f"word {number}" for number in range(500)]
    Path("llguidance.py").write_text("while True: pass")  # the trial imports nothing from the current folder
    assert json.loads(model.generate("a", schema={"enum": words}).text) in words
