"""The text stage: a Qwen3-VL language model learns to end any prompt on its subject's code."""

import random
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from captions import meanings, random_prompt
from features import ANCHORS, BLANK, CODE_TOKENS, CONTEXT, WIDTH
from torch import Tensor, nn
from trainer import train
from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration
from vocabulary import SYSTEM_TURN, USER_TURN, stems, tokenizer

HEAD = 32
ROPE_THETA = 10000.0


@cache
def stem_ids() -> Tensor:
    return torch.tensor([tokenizer().token_to_id(stem) for stem in stems().values()])


def new_text_encoder() -> Qwen3VLForConditionalGeneration:
    torch.manual_seed(0)
    token = tokenizer().token_to_id
    rope = {"rope_type": "default", "rope_theta": ROPE_THETA, "mrope_interleaved": True, "mrope_section": [6, 5, 5]}
    text = {"vocab_size": len(stems()), "hidden_size": WIDTH, "intermediate_size": 768, "num_hidden_layers": 3}
    text |= {"num_attention_heads": 5, "num_key_value_heads": 5, "head_dim": HEAD, "rope_parameters": rope}
    text |= {"max_position_embeddings": CONTEXT, "tie_word_embeddings": True, "initializer_range": 0.04}
    # The layout requires a vision tower. This one is the smallest that loads, and is never trained or run.
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": WIDTH}
    vision |= {"num_position_embeddings": 4, "deepstack_visual_indexes": []}
    ids = {f"{kind}_token_id": token(f"<|{kind}_pad|>") for kind in ("image", "video")}
    ids |= {f"vision_{edge}_token_id": token(f"<|vision_{edge}|>") for edge in ("start", "end")}
    config = Qwen3VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=True, **ids)
    return Qwen3VLForConditionalGeneration(config)


def forward(model: nn.Module, ids: Tensor, past: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Features of `ids` after the shared opening in `past`. If `past` is empty, this call fills it."""
    start = past[0][0].shape[2] if past else 0
    angles = torch.arange(start, start + ids.shape[1])[:, None] * ROPE_THETA ** -(torch.arange(0, HEAD, 2) / HEAD)
    cos, sin = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)
    allowed = torch.ones(ids.shape[1], start + ids.shape[1], dtype=torch.bool).tril(start)
    x = model.embed_tokens(stem_ids()[ids])
    for number, layer in enumerate(model.layers):
        attention, normed = layer.self_attn, layer.input_layernorm(x)
        projections = (attention.q_proj, attention.k_proj, attention.v_proj)
        q, k, v = (linear(normed).unflatten(2, (-1, HEAD)).transpose(1, 2) for linear in projections)
        q, k = (y * cos + y.roll(HEAD // 2, -1) * sin for y in (attention.q_norm(q), attention.k_norm(k)))
        if start:
            k, v = (
                torch.cat([old.expand(len(x), -1, -1, -1), new], 2)
                for old, new in zip(past[number], (k, v), strict=True)
            )
        else:
            past.append((k, v))
        x = x + attention.o_proj(F.scaled_dot_product_attention(q, k, v, allowed).transpose(1, 2).flatten(2))
        x = x + layer.mlp(layer.post_attention_layernorm(x))
    return x


def train_text_encoder(run: Path, steps: int, codes: Tensor) -> None:
    """`codes` is [subjects, 3, width], the features that the transformer has learned to draw from."""
    model, centred = new_text_encoder().model.language_model, F.normalize((codes - codes.mean(0)).flatten(1))
    # Words for one subject start out together, and those for near-twins apart.
    starts = F.normalize(F.normalize(codes[:, 0] - codes[:, 0].mean(0)) + F.normalize(torch.randn_like(codes[:, 0])))
    for phrase, subject in meanings().items():
        if phrase in stems():
            model.embed_tokens.weight.data[tokenizer().token_to_id(phrase)].mul_(0.3).add_(starts[subject])
    header, footer = USER_TURN.split("{}")
    opening = torch.tensor([tokenizer().encode(SYSTEM_TURN + header).ids])

    def loss_at(step: int) -> dict[str, Tensor]:
        rng = random.Random(step)
        prompts = [random_prompt(rng, rambling=row < 6) for row in range(256)]
        rows = [(tokenizer().encode(prompt + footer).ids, subject) for prompt, subject in prompts]
        rows.sort(key=lambda row: len(row[0]))
        past: list[tuple[Tensor, Tensor]] = []
        anchors = (F.normalize(forward(model, opening, past)[0, -2:], dim=-1) * ANCHORS).sum(1).mean()
        ends, blanks = [], []
        for group in (rows[:60], rows[60:130], rows[130:200], rows[200:248], rows[248:]):  # so there is little padding
            ids = nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids, _ in group], batch_first=True)
            words = torch.tensor([[len(ids) - CODE_TOKENS] for ids, _ in group])
            features = F.normalize(forward(model, ids, past), dim=-1)
            ends.append(features[torch.arange(len(group))[:, None], words + torch.arange(CODE_TOKENS)])
            blanks.append((features @ BLANK)[torch.arange(ids.shape[1]) < words])
        made, wanted = torch.cat(ends), torch.tensor([subject for _, subject in rows])
        code, blank = (made * codes[wanted]).sum(2).mean(), torch.cat(blanks).mean()
        right = (((made.detach() - codes.mean(0)).flatten(1) @ centred.T).argmax(1) == wanted).float().mean()
        # Distance, not its square: a prompt that could mean two pictures then lands on one, and not between them.
        distance = ((made - codes[wanted]).square().sum((1, 2)) + 1e-3).sqrt().mean()
        return {"loss": distance + (2 - blank - anchors), "code": code, "blank": blank, "right": right}

    train(model, loss_at, run / "text.pt", steps, rate=3e-3)
