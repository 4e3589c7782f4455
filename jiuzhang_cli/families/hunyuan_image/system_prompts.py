"""The built-in system prompts. They exist only in a Python file of the checkpoint, which is parsed and never run."""

import ast
import warnings

from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.models.config import Config

FILE = "system_prompt.py"
# For each value of `use_system_prompt`, the constant that holds it.
CONSTANTS = {
    "en_unified": "unified_system_prompt_en",
    "en_vanilla": "t2i_system_prompt_en_vanilla",
    "en_recaption": "t2i_system_prompt_en_recaption",
    "en_think_recaption": "t2i_system_prompt_en_think_recaption",
}
# The published file is a twentieth of this, and parsing takes hundreds of bytes a character.
MOST_BYTES = 400_000
ADVICE = "Pass `system` with your own text, or with an empty one for none"


def built_in_system_prompt(source: Source, generation: Config) -> str:
    """Return the system prompt that the generation config names, which may be empty."""
    name = generation.get("use_system_prompt", str, "None")
    if name == "None":
        return ""
    if name not in CONSTANTS:
        raise generation.fault(f"use_system_prompt = {name[:40]!r} is not supported. {ADVICE}")
    path = source.find(FILE)
    if path is None:
        raise ModelError(f"{source.name} has no {FILE}, which holds its system prompt. {ADVICE}.")
    if path.stat().st_size > MOST_BYTES:
        raise ModelError(f"{source.name}/{FILE} is over {MOST_BYTES:,} bytes, too large to parse. {ADVICE}.")
    prompt = string_constant(source.text(FILE), CONSTANTS[name])
    if prompt is None:
        raise ModelError(f"{source.name}/{FILE} does not set {CONSTANTS[name]} to a plain string. {ADVICE}.")
    return prompt


def string_constant(code: str, name: str) -> str | None:
    """Find the string that the code assigns to this name. Return None if it does anything else to the name."""
    try:
        with warnings.catch_warnings(action="ignore"):  # such as of a backslash that escapes nothing
            module = ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    names = (node for node in ast.walk(module) if isinstance(node, ast.Name) and node.id == name)
    if sum(not isinstance(node.ctx, ast.Load) for node in names) != 1:
        return None
    for statement in module.body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=target)], value=ast.Constant(value=str(text))) if target == name:
                return text
    return None
