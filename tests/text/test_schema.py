"""--schema. The model's weights are random, so only the constraint can make its output valid."""

import enum
import json
import socket
from pathlib import Path
from typing import Annotated

import jsonschema
import pydantic
import pytest

import jiuzhang_cli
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
        ({"$schema": 7, "type": "null"}, "$schema"),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "propertyNames": {"$ref": None}}, "$ref"),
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
