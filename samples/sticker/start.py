"""The starting point of a run: the bundled model, taken apart into the shapes that the stages train."""

from pathlib import Path

import torch
import torch.nn.functional as F
from autoencoder import new_vae
from features import BLANK, FIRST_CODE, SCENE_TOKENS, SECOND_CODE, USER_TURN
from latents import ADDED_SCALE, ARTWORK_CHANNELS, CHANNELS, DENOISED_CHANNELS, HALF_ARTWORK, REFERENCE_SCALE
from safetensors.torch import load_file
from scenes import Figure, Scene
from subjects import subjects
from text_encoder import Reader, forward
from text_stage import opening
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformer import REFERENCE_GAIN, Student, drawn
from transformer_stage import Painter
from vocabulary import UNKNOWN, tokenizer, vocabulary

BUNDLED = Path(__file__).parents[2] / "jiuzhang_cli" / "assets" / "sticker"
LANGUAGE_MODEL = "model.language_model."


def weights(folder: Path, part: str) -> dict[str, Tensor]:
    (path,) = (folder / part).glob("*.safetensors")
    return {name: weight.float() for name, weight in load_file(path).items()}


def group_means(values: Tensor, groups: Tensor, table: Tensor) -> Tensor:
    """Average the values of each group. A group that has none keeps its row of `table`."""
    return table.index_reduce(0, groups, values, "mean", include_self=False)


def starting_reader(folder: Path) -> Reader:
    """Split each embedding into a meaning and a role. A word that is new starts near the unknown word."""
    stored = weights(folder, "text_encoder")
    reader = Reader()
    reader.layers.load_state_dict(
        {name: stored[f"{LANGUAGE_MODEL}layers.{name}"] for name in reader.layers.state_dict()}
    )
    stored_ids = Tokenizer.from_file(str(folder / "processor" / "tokenizer.json")).get_vocab()
    table = stored[LANGUAGE_MODEL + "embed_tokens.weight"]
    shared = [token for token in vocabulary() if token in stored_ids]
    embeddings = table[[stored_ids[token] for token in shared]]
    ids = torch.tensor([vocabulary()[token] for token in shared])
    meanings = 0.7 * table[stored_ids[UNKNOWN]] + reader.meaning_table
    roles = torch.zeros_like(reader.role_table)
    for _ in range(200):
        meanings = group_means(embeddings - roles[reader.roles[ids]], reader.meanings[ids], meanings)
        roles = group_means(embeddings - meanings[reader.meanings[ids]], reader.roles[ids], roles)
    reader.meaning_table.copy_(meanings)
    reader.role_table.copy_(roles)
    return reader


def load_narrowed(model: nn.Module, stored: dict[str, Tensor]) -> None:
    """Load the leading corner of each weight, which leaves out the channels that only a reference fills."""
    for name, own in model.state_dict().items():
        own.copy_(stored[name][tuple(slice(length) for length in own.shape)])


def starting_student(folder: Path) -> Student:
    stored = weights(folder, "transformer")
    student = Student()
    load_narrowed(student.transformer, stored)
    student.transformer.proj_out.weight[DENOISED_CHANNELS:] /= ADDED_SCALE
    student.reference_in.weight.copy_(stored["img_in.weight"][:, CHANNELS:] * REFERENCE_SCALE / REFERENCE_GAIN)
    return student


def starting_vae(folder: Path) -> nn.Module:
    stored = weights(folder, "vae")
    for name in ("quant_conv.weight", "quant_conv.bias"):
        stored[name][CHANNELS : CHANNELS + ARTWORK_CHANNELS] = stored[name][CHANNELS:][HALF_ARTWORK].clone()
    vae = new_vae()
    load_narrowed(vae, stored)
    return vae


def code_for(reader: Reader, prompt: str, references: int, tokens: slice) -> Tensor:
    """Read a prompt, and give one of the codes that it ends on."""
    start = torch.tensor(opening(references))
    ids = torch.tensor(tokenizer().encode(prompt + USER_TURN.split("{}")[1]).ids)
    positions = (start[-1, 2] + 1 + torch.arange(len(ids)))[:, None].expand(-1, 3)
    row = torch.cat([start[:, 0], ids])[None]
    features = forward(reader, reader.embedded(row), torch.cat([start[:, 2:], positions])[None], 0 * row)
    code = features[0, -SCENE_TOKENS:][tokens]
    return F.normalize(code - (code @ BLANK)[:, None] * BLANK, dim=-1)


@torch.no_grad()
def save_starting_weights(run: Path, folder: Path = BUNDLED) -> tuple[Reader, Painter]:
    """Save the weights that each stage starts from, and return them."""
    reader = starting_reader(folder)
    painter = Painter()
    painter.student = starting_student(folder)
    painter.vae = starting_vae(folder)
    (run / "start").mkdir(parents=True, exist_ok=True)
    for name, model in {"text": reader, "transformer": painter}.items():
        torch.save({"model": model.state_dict()}, run / "start" / f"{name}.pt")
    return reader, painter


@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def prepare(run: Path, folder: Path = BUNDLED) -> None:
    """Save each part's weights, and what the model knows of each subject."""
    reader, painter = save_starting_weights(run, folder)
    named = [code_for(reader, subject.emoji, 0, FIRST_CODE) for subject in subjects()]
    codes = torch.stack([*named, code_for(reader, "", 2, SECOND_CODE), code_for(reader, "", 2, FIRST_CODE)])
    figures = [Figure(subject) for subject in range(len(subjects()))]
    once = drawn(painter.student, [Scene("one", (figure,)) for figure in figures], codes)
    twice = drawn(painter.student, [Scene("two", (figure,)) for figure in figures], codes)
    known = {"codes": codes, "full": once.clone(), "half": twice[..., 2:6, :4].clone()}
    torch.save(known | {"empty": twice[:, :, 0].mean((0, 2))}, run / "start" / "knowledge.pt")
