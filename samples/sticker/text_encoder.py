"""The text encoder: transformers' Qwen3-VL, with a compiled forward pass that reads several prompts in one row."""

import torch
import torch.nn.functional as F
from features import CONTEXT, WIDTH
from lexicon import Word, lexicon
from torch import Tensor, nn
from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration
from vocabulary import tokenizer, vocabulary

HEAD = 32
ROPE_THETA = 10000.0


def new_text_encoder() -> Qwen3VLForConditionalGeneration:
    torch.manual_seed(0)
    token = tokenizer().token_to_id
    rope = {"rope_type": "default", "rope_theta": ROPE_THETA, "mrope_interleaved": True, "mrope_section": [6, 5, 5]}
    text = {"vocab_size": len(vocabulary()), "hidden_size": WIDTH, "intermediate_size": 768, "num_hidden_layers": 4}
    text |= {"num_attention_heads": 5, "num_key_value_heads": 5, "head_dim": HEAD, "rope_parameters": rope}
    text |= {"max_position_embeddings": CONTEXT, "tie_word_embeddings": True, "initializer_range": 0.04}
    # The layout requires a vision tower. This one is the smallest that loads, and sees every picture alike.
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": WIDTH}
    vision |= {"num_position_embeddings": 4, "deepstack_visual_indexes": []}
    ids = {f"{kind}_token_id": token(f"<|{kind}_pad|>") for kind in ("image", "video")}
    ids |= {f"vision_{edge}_token_id": token(f"<|vision_{edge}|>") for edge in ("start", "end")}
    config = Qwen3VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=True, **ids)
    return Qwen3VLForConditionalGeneration(config)


def token_words() -> list[Word]:
    return [lexicon().get(token, Word(token, "template", "")) for token in vocabulary()]


def numbered(names: list[str]) -> Tensor:
    """Return each name's place among the different names."""
    places = {name: place for place, name in enumerate(sorted(set(names)))}
    return torch.tensor([places[name] for name in names])


class Reader(nn.Module):
    """The language model. A token's embedding is the sum of one for its meaning and one for its role."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = new_text_encoder().model.language_model.layers
        self.register_buffer("meanings", numbered([word.meaning for word in token_words()]), persistent=False)
        self.register_buffer("roles", numbered([word.role + word.language for word in token_words()]), persistent=False)
        self.meaning_table = nn.Parameter(0.12 * torch.randn(int(self.meanings.max()) + 1, WIDTH))
        self.role_table = nn.Parameter(0.05 * torch.randn(int(self.roles.max()) + 1, WIDTH))

    def embedded(self, ids: Tensor) -> Tensor:
        return F.embedding(self.meanings[ids], self.meaning_table) + F.embedding(self.roles[ids], self.role_table)


@torch.compile(dynamic=False)
def layer_forward(layer: nn.Module, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
    def rotated(y: Tensor, norm: nn.Module) -> Tensor:
        first, second = norm(y.float()).chunk(2, -1)
        return torch.cat([first * cos - second * sin, first * sin + second * cos], -1).transpose(1, 2)

    attention = layer.self_attn
    weights = torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight])
    q, k, v = F.linear(layer.input_layernorm(x), weights).unflatten(2, (3, -1, HEAD)).unbind(2)
    scores = rotated(q, attention.q_norm) @ rotated(k, attention.k_norm).mT
    mixed = torch.softmax(scores * HEAD**-0.5 + mask, -1) @ v.transpose(1, 2)
    x = x + attention.o_proj(mixed.transpose(1, 2).flatten(2))
    return x + layer.mlp(layer.post_attention_layernorm(x))


def forward(model: nn.Module, x: Tensor, positions: Tensor, prompts: Tensor) -> Tensor:
    """Read the embeddings `x`. `prompts` numbers each token's prompt, and is 0 in the opening that a row shares.

    `positions` is [rows, tokens, 3]. The rotary frequencies take its axes in turn.
    """
    angles = positions[:, :, None, torch.arange(HEAD // 2) % 3] * ROPE_THETA ** -(torch.arange(0, HEAD, 2) / HEAD)
    keys = prompts[:, None, :]
    allowed = ((keys == prompts[:, :, None]) | (keys == 0)).tril()
    mask = torch.where(allowed, 0.0, -1e4)[:, None]
    for layer in model.layers:
        x = layer_forward(layer, x, angles.cos(), angles.sin(), mask)
    return x
