"""--schema. The model's weights are random, so only the constraint can make its output valid."""

import json
from pathlib import Path

import jsonschema
import pytest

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


def test_cut_json_is_a_failure_and_no_file(gen):
    gen(SCHEMA, "-n", 5, "-o", "out.json").refuses(4, "cut short", "-n")
    assert not Path("out.json").exists() and gen(SCHEMA, "-n", 5).code == 4


@pytest.mark.parametrize(
    "schema", [[], {"type": "nonsense"}, {"$ref": "#/nowhere"}, {"type": "array", "uniqueItems": True}]
)
def test_a_schema_that_cannot_be_enforced_is_refused(gen, schema):
    gen(schema).refuses(2, "chema")


def test_other_endings_are_refused(gen):
    gen(SCHEMA, "--stop", "}").refuses(2, "--stop")
