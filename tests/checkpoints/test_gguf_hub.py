"""One file of a repository, through the mock of the hub on loopback."""

import json

import pytest

from jiuzhang_cli.checkpoints.gguf.file_names import by_tag
from tests.helpers import checkpoints, gguf_files
from tests.helpers.mock_hub import COMMIT

ANSWER = ["gen-text", "hi", "-n", "4", "--ignore-eos"]


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """Llama 3's config needs the values of a tensor, which here is in the last piece."""
    folder = tmp_path_factory.mktemp("pieces")
    sizes = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 4, "head_dim": 16}
    original = checkpoints.llama(folder / "original", **checkpoints.FAMILIES["llama 3"] | sizes)
    gguf_files.convert(original, folder / "small-q4_0.gguf", gguf_files.Type.Q4_0, pieces=2)
    return sorted(folder.glob("*.gguf"))


@pytest.fixture
def repository(hub, pieces):
    others = ["small-Q4_0_8_8.gguf", "small-UD-Q4_0.gguf", "mmproj-Q4_0.gguf", "README.md"]
    hub.files = {f"Q4_0/{file.name}": file.read_bytes() for file in pieces} | dict.fromkeys(others, b"unwanted")
    hub.command = []
    return hub


def downloaded(folder):
    return sorted(file.name for file in folder.glob(f"hub/*/snapshots/{COMMIT}/**/*.*"))


@pytest.mark.parametrize(("name", "ranges"), [(":q4_0", True), ("/Q4_0/small-q4_0-00001-of-00002.gguf", False)])
def test_the_header_is_checked_first_and_then_only_the_named_model_is_fetched(
    jz, repository, pieces, tmp_path, name, ranges
):
    repository.serves_ranges = ranges
    command = [*ANSWER, "-m", f"some/model{name}"]
    dry = json.loads(repository.jz("trace", "--dry-run", "--json", *command).stdout)
    assert dry["weight_bytes"] == jz("trace", "--json", *ANSWER, "-m", pieces[0]).json["weight_bytes"]
    assert not downloaded(tmp_path)

    first = repository.jz(*command)
    assert first.stdout == jz(*ANSWER, "-m", pieces[0]).text
    assert f"Downloading {sum(file.stat().st_size for file in pieces) / 1000:.0f} kB" in first.stderr
    assert downloaded(tmp_path) == [file.name for file in pieces]
    repository.requests.clear()
    assert repository.jz(*command).stdout == first.stdout and not repository.requests


def test_a_batch_that_began_before_the_download_resumes_after_it(repository, tmp_path):
    (tmp_path / "prompts.txt").write_text("hi\n")
    command = ["gen-text", "-m", "some/model:Q4_0", "-n", "2", "--batch", tmp_path / "prompts.txt"]
    command += ["-o", tmp_path / "results.jsonl"]
    assert repository.jz(*command).returncode == 0
    assert "Rows done: 1, 1 of them earlier." in repository.jz(*command, "--resume").stderr


def test_pull_mends_a_damaged_copy(repository, pieces, tmp_path):
    folder = repository.jz("pull", "some/model:Q4_0").stdout.strip()
    cached = next(tmp_path.glob(f"hub/*/snapshots/*/Q4_0/{pieces[1].name}"))
    assert folder == str(cached.parent)
    cached.write_bytes(pieces[1].read_bytes()[:-100])
    assert "jz pull --force" in repository.jz(*ANSWER, "-m", "some/model:Q4_0").stderr
    assert repository.jz("pull", "some/model:Q4_0", "--force").returncode == 0
    assert cached.read_bytes() == pieces[1].read_bytes()


def test_offline_the_pull_that_is_advised_has_the_revision(jz, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    jz(*ANSWER, "-m", "some/model:Q4_0", "--revision", "v2").refuses(3, "jz pull some/model:Q4_0 --revision v2")


def test_a_repository_that_has_moved_on_since_it_was_cached(repository):
    assert repository.jz("pull", "some/model:Q4_0").returncode == 0
    assert "jz pull --force" in repository.jz(*ANSWER, "-m", "some/model:Q6_K").stderr
    repository.refusal = (404, {"X-Error-Code": "RevisionNotFound"})
    squashed = repository.jz(*ANSWER, "-m", "some/model:Q6_K").stderr
    assert COMMIT in squashed and "jz pull --force" in squashed


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("", "some/model:Q4_0, from Q4_0, Q4_0_8_8, UD-Q4_0"),
        (":Q6_K", "It has Q4_0, Q4_0_8_8, UD-Q4_0"),
        (":UD-Q4_0", "not a GGUF file"),
        ("/other.gguf", "some/model has no other.gguf"),
    ],
)
def test_refusals_download_nothing(repository, tmp_path, name, words):
    finished = repository.jz(*ANSWER, "-m", f"some/model{name}")
    assert finished.returncode == 3 and words in finished.stderr and not downloaded(tmp_path)


def test_the_tags_are_listed_by_a_pull_and_beside_a_config(repository, llama):
    assert "some/model:Q4_0" in repository.jz("pull", "some/model").stderr
    repository.files["config.json"] = (llama / "config.json").read_bytes()
    assert "some/model:Q4_0" in repository.jz(*ANSWER, "-m", "some/model").stderr


def test_one_weight_file_beside_a_config(hub, tmp_path):
    hub.files["tuned.safetensors"] = hub.files["model.safetensors"]
    assert hub.jz("-m", "some/model/tuned.safetensors").returncode == 0
    assert [name for name in downloaded(tmp_path) if name.endswith(".safetensors")] == ["tuned.safetensors"]


def test_tags_as_publishers_spell_them():
    files = {
        "Q4_K_M": "llama-2-7b.Q4_K_M.gguf",
        "Q8_0": "qwen2.5-0.5b-instruct-q8_0.gguf",
        "IQ4_XS": "model_IQ4_XS.gguf",
        "F16": "ggml-model-f16.gguf",
        "BF16": "BF16/Qwen3-32B-BF16-00001-of-00002.gguf",
        "UD-Q4_K_XL": "Qwen3-4B-UD-Q4_K_XL.gguf",
    }
    others = ["BF16/Qwen3-32B-BF16-00002-of-00002.gguf", "mmproj-F16.gguf", "imatrix.gguf", "Q4_K_M.md"]
    assert by_tag([*files.values(), *others]) == {tag: [file] for tag, file in files.items()}


@pytest.mark.parametrize(
    "other",
    ["mtp-a-Q8_0", "dflash-a-Q8_0", "eagle3-a-Q8_0", "dspark-a-Q8_0", "imatrix-Q8_0", "MTP/a-Q8_0", "a-Q8_0-imat"],
)
def test_a_file_beside_the_model_does_not_make_its_tag_ambiguous(other):
    assert by_tag(["z-Q8_0.gguf", f"{other}.gguf"]) == {"Q8_0": ["z-Q8_0.gguf"]}


@pytest.mark.parametrize(
    ("file", "tag"),
    [
        ("gemma-4-E2B_q4_0-it.gguf", "Q4_0"),
        ("gemma.q4_k_m.it.gguf", "Q4_K_M"),
        ("model-bf16-UD-IQ2_XXS-v2.gguf", "UD-IQ2_XXS"),
        ("Q6_K/model-00001-of-00002.gguf", "Q6_K"),
        ("model-Q4_K_M-imatrix.gguf", "Q4_K_M"),
        ("Qwen3.6-27B-MTP-Q4_K_M.gguf", "Q4_K_M"),
        ("mtp-Qwen3.6-27B-Q8_0.gguf", None),
        ("seq2seq-Qwen3-f160.gguf", None),
    ],
)
def test_a_tag_is_found_anywhere_in_a_models_name(file, tag):
    assert by_tag([file]) == ({tag: [file]} if tag else {})


def test_files_with_no_tag_are_listed(repository):
    repository.files = dict.fromkeys(["dflash-small.gguf", "small.gguf", "tiny.gguf", "tiny.imatrix.gguf"], b"")
    for name in ("some/model", "some/model:Q4_0"):
        assert "some/model/small.gguf, from small.gguf, tiny.gguf." in repository.jz(*ANSWER, "-m", name).stderr


def test_the_hint_for_a_folder_names_the_model_and_not_its_draft_head(jz, tmp_path):
    for name in ("dflash-small.gguf", "small.gguf"):
        (tmp_path / name).touch()
    jz(*ANSWER, "-m", tmp_path).refuses(3, "/small.gguf")
