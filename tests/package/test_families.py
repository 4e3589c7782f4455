"""A family is its folder and one line in the registry, and nothing else knows of it."""

import json
import re
from fnmatch import fnmatch

import pytest
import torch
import transformers

from jiuzhang_cli.families.registry import FAMILIES, PUBLISHED, resolve
from tests.helpers import checkpoints
from tests.helpers.processes import ROOT
from tests.helpers.scripts import run_python

PACKAGE = ROOT / "jiuzhang_cli"
ALIAS = "|".join(map(re.escape, sorted(PUBLISHED, key=len, reverse=True)))
# Where a name may stand outside its folder: the files, the text, and why.
EXEMPT = [
    ("families/registry.py", r'(?m)^    "\w+",$', "the family's one line"),
    ("*", r"(?i)llama[._-]?(cpp|bench)", "llama.cpp is a peer, and defines GGUF"),
    ("inspection/benchmarks/contenders/llamacpp_text.py", r"(?i)llama", "that peer's own API"),
    ("cli/*", rf"(-m|jz pull|--reference|--from-model) ({ALIAS})", "an example shows an alias as users type it"),
    ("cli/*", r"(?m)^(DEFAULT_MODELS|BARE_\w+) = .*", "the models that are used where none is named"),
    ("cli/*", rf"(_MODEL, or|Otherwise \w+ and|bundled) ({ALIAS})", "help says which those are"),
    ("server/options.py", rf"_MODEL, or ({ALIAS})", "the same, for the server's flags"),
    ("checkpoints/gguf/vocabulary.py", r'(?m)^[A-Z_]+ = "\w+"', "GGUF's names for tokenizer algorithms"),
    ("checkpoints/tokenizers/rules.py", r"\.Bert(Normalizer|PreTokenizer)", "classes of the tokenizers library"),
    ("checkpoints/gguf/writing.py", r"gguf\.LlamaFileType", "a class of the gguf package"),
    ("backends/cpu/compiled/*", r"builder\.phi", "LLVM's instruction"),
    ("families/gpt2/__init__.py", r'"phi-2"', "GGUF's name for GPT-2's word rules, in one model that borrows them"),
    ("embeddings/recipe.py", r"sentence_bert_config", "a file that sentence-transformers saves for any model"),
    ("images/parameters.py", "SDE", "a kind of sampler, which only starts as SD does"),
    ("models/rotary.py", r'"llama3"', "transformers' name for a RoPE scaling that any model may ask for"),
]

# What people call a family, beside what its descriptor does.
NICKNAMES = {"stable_diffusion": ["SD"], "klein": ["FLUX"], "bert": ["RoBERTa"], "gpt_oss": ["Harmony"]}


def names_of(folder, family):
    """List what a descriptor calls its family. `gemma4_text` also gives `gemma`."""
    names = {folder, family.title, *family.model_types, *family.pictures, *family.gguf, *family.aliases}
    names.update(NICKNAMES.get(folder, ()))
    stems = {stem[0] for name in names if (stem := re.match(r"[a-z]{4,}(?=\d)", name))}
    return {re.sub(r"[\W_]", "", name).lower() for name in names | stems}


OWNERS = {}
for folder, family in FAMILIES.items():
    for name in names_of(folder, family):
        OWNERS.setdefault(name, set()).add(folder)
# A name counts in any case and with any separators, as a word of its own or as a part of an identifier.
SPELLINGS = "|".join("[-_. ]?".join(name) for name in sorted(OWNERS, key=len, reverse=True))
NAME = re.compile(rf"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z])|(?=[A-Z][a-z]))(?i:{SPELLINGS})(?![a-z])")


def known_to(folder):
    """List the families that a folder may name: its own, and those that it builds on."""
    return {folder}.union(*map(known_to, FAMILIES[folder].builds_on)) if folder in FAMILIES else set()


def stray_names(file, text, exempt=EXEMPT):
    """List the names in a file of the package, or in its path, that are not its own to use."""
    known = known_to(file.split("/")[1]) if file.startswith("families/") else set()
    text = f"{text}\n{file}"
    for files, pattern, _ in exempt:
        if fnmatch(file, files):
            text = re.sub(pattern, "", text)
    lines = enumerate(text.splitlines(), 1)
    found = [(number, name) for number, line in lines for name in NAME.findall(line)]
    return [
        f"{file}:{number}: {name}" for number, name in found if not known & OWNERS[re.sub(r"[\W_]", "", name).lower()]
    ]


SOURCES = {file.relative_to(PACKAGE).as_posix(): file.read_text(encoding="utf-8") for file in PACKAGE.rglob("*.py")}


def test_no_family_is_named_outside_its_folder():
    assert [stray for file, text in SOURCES.items() for stray in stray_names(file, text)] == []


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("text/engine.py", 'if kind == "qwen3_moe":'),
        ("models/layers.py", "# as Gemma does"),
        ("runtime/budget.py", "class KleinBudget: ..."),
        ("images/drawing.py", "def for_stable_diffusion(): ..."),
        ("images/drawing.py", "transformers.AutoencoderKLQwenImage21"),
        ("images/request.py", "# For SD only"),
        ("cli/main.py", "GPT2 = True"),
        ("cli/gen_image.py", 'if model == "sdxl":'),
        ("cli/gen_image.py", "from jiuzhang_cli.families.klein import pipeline"),
        ("models/mistral.py", ""),
        ("families/gemma/decoder.py", "from jiuzhang_cli.families.qwen.configs import read"),
        ("families/qwen/vision.py", "# Qwen-Image uses this"),
        ("families/registry.py", 'SPECIAL = "bert"'),
    ],
)
def test_a_stray_name_is_found(file, text):
    assert stray_names(file, text)


def test_each_exemption_is_needed():
    for exemption in EXEMPT:
        others = [other for other in EXEMPT if other != exemption]
        assert any(stray_names(file, text, others) for file, text in SOURCES.items() if fnmatch(file, exemption[0]))


def test_each_folder_is_registered_and_no_two_declare_the_same():
    assert {file.parent.name for file in PACKAGE.glob("families/*/__init__.py")} == set(FAMILIES)
    for table in ("model_types", "pictures", "gguf", "word_rules", "tokenizers", "aliases"):
        keys = [key for family in FAMILIES.values() for key in getattr(family, table)]
        assert len(keys) == len(set(keys)), table


def test_what_a_family_says_of_an_option_is_in_its_help(jz):
    shown = re.sub(r"\W", "", jz("gen-image", "--help").stdout.decode())
    for family in FAMILIES.values():
        for sentence in family.option_help.values():
            assert re.sub(r"\W", "", sentence) in shown


def test_all_that_a_descriptor_names_exists():
    for folder, family in FAMILIES.items():
        for name in re.findall(r"'(\w+\.[\w.]+:[\w.]+)'", repr(family)):
            assert name.split(".")[0] in known_to(folder) and resolve(name) is not None


def test_reading_the_registry_imports_only_descriptors():
    script = "import sys, jiuzhang_cli.families.registry; print(*sys.modules)"
    ours = {name for name in run_python(script).stdout.split() if name.startswith("jiuzhang_cli.") or name == "numpy"}
    descriptors = {f"jiuzhang_cli.families.{name}" for name in (*FAMILIES, "family", "registry")}
    assert ours - {"jiuzhang_cli.errors"} == {"jiuzhang_cli.families", *descriptors}


def package_with_the_manuals_family(root):
    """Link to the package's files, and add only the manual's folder and its line in the registry."""
    families = root / "jiuzhang_cli/families"
    (families / "seed_oss").mkdir(parents=True)
    for entry in [*PACKAGE.iterdir(), *(PACKAGE / "families").iterdir()]:
        if entry.name not in ("families", "registry.py", "__pycache__"):
            (families.parent / entry.relative_to(PACKAGE)).symlink_to(entry)
    page = (ROOT / "docs/adding-a-model.md").read_text()
    for file, code in re.findall(r"(?s)```python\n# (families/\S+)\n(.*?)```", page):
        (families.parent / file).write_text(code)
    registry = SOURCES["families/registry.py"].replace("FOLDERS = (\n", 'FOLDERS = (\n    "seed_oss",\n')
    (families / "registry.py").write_text(registry)
    return root


def test_a_folder_and_one_line_add_a_family(jz, tmp_path):
    model = checkpoints.llama(tmp_path / "model", kind="seed_oss")
    ids = list(range(10, 30))
    command = ["gen-text", "-m", model, "--ids", ",".join(map(str, ids)), "-n", 4, "--ignore-eos", "--temperature", 0]
    assert "'seed_oss' is not supported" in jz(*command).stderr
    root = package_with_the_manuals_family(tmp_path / "package")

    def output_of(*arguments):
        script = "import sys; sys.path.insert(0, sys.argv.pop(1)); from jiuzhang_cli.__main__ import main; main()"
        finished = run_python(script, root, *arguments)
        assert finished.returncode == 0, finished.stderr
        return finished.stdout

    answer = json.loads(output_of(*command, "--json"))["token_ids"]
    oracle = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    assert answer == oracle(torch.tensor([ids + answer])).logits[0, -5:-1].argmax(-1).tolist()
    assert "self_attn" in output_of("trace", *command)
    (model / "model.safetensors").unlink()
    assert "Nothing was computed" in output_of("trace", "--dry-run", *command)


def test_a_familys_own_generation_keys_are_refused_for_another(jz, own_llama):
    checkpoints.edit_json(own_llama / "generation_config.json", bot_task="think")
    jz("gen-text", "Hi", "-m", own_llama, "-n", 1).refuses(3, "bot_task")
