"""Small checkpoints with a head that drafts, and transformers' logits for that head's guesses."""

import json
from functools import cache

import torch
import transformers
from safetensors.torch import load_file
from transformers.modeling_layers import MtpModel

from tests.helpers import checkpoints, qwen_checkpoints
from tests.helpers.gemma_checkpoints import FULL, SLIDING

# The published names under `mtp.`, and those of transformers' layer.
MTP_NAMES = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "post_norm"}


def qwen_with_head(folder, kind):
    """Its head's experts, if it has any, are stacked, and the decoder's are not."""
    qwen_checkpoints.qwen(folder, kind, mtp_num_hidden_layers=1)
    layer = checkpoints.randomised(_mtp_networks(folder)[1].layers[0])
    published = {f"{theirs}.weight": f"{ours}.weight" for ours, theirs in MTP_NAMES.items()}
    head = {
        "mtp." + published.get(name, name.replace("mtp_block", "layers.0")): weight.bfloat16()
        for name, weight in layer.state_dict().items()
    }
    checkpoints.edit_weights(folder / "model.safetensors", lambda weights: weights.update(head))
    return folder


def _mtp_networks(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    return model, MtpModel(model, 1).eval()


def mtp_reference(folder):
    """Give a function of an answer's ids, how many were known, and the guesses since, which gives the next logits."""
    model, head = _mtp_networks(folder)
    stored = {name[4:]: w for name, w in load_file(folder / "model.safetensors").items() if name.startswith("mtp.")}
    for ours, theirs in MTP_NAMES.items():
        stored[f"{theirs}.weight"] = stored.pop(f"{ours}.weight")
    head.layers[0].load_state_dict({name.replace("layers.0", "mtp_block"): w for name, w in stored.items()})
    hidden_of = cache(lambda ids: model.model(torch.tensor([ids])).last_hidden_state)

    @torch.no_grad()
    def logits(ids, known, guesses):
        states = hidden_of(tuple(ids))[:, : known - 1]
        following = torch.tensor([[*ids[1:known], *guesses]])
        for count in range(known - 1, known + len(guesses)):
            positions = torch.arange(1, count + 1)[None, None]
            state = head.forward_layer(0, states, positions, None, input_ids=following[:, :count])[:, -1:]
            states = torch.cat([states, state], dim=1)
        return model.lm_head(state)[0, 0].numpy()

    return logits


def assistant(folder, target, has_centroids=True, **text_changes):
    """Write an assistant for the Gemma 4 in `target`."""
    torch.manual_seed(1)
    text = json.loads((target / "config.json").read_text())["text_config"]
    config = {"model_type": "gemma4_assistant", "backbone_hidden_size": text["hidden_size"], "dtype": "bfloat16"}
    config |= {"use_ordered_embeddings": has_centroids, "num_centroids": 20, "centroid_intermediate_top_k": 12}
    text |= {"model_type": "gemma4_text", "hidden_size": 32, "num_attention_heads": 2, "final_logit_softcapping": None}
    text |= {"num_hidden_layers": 3, "num_kv_shared_layers": 3, "layer_types": [SLIDING, SLIDING, FULL]}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    config["text_config"] = text | {"use_double_wide_mlp": False, "enable_moe_block": False} | text_changes
    published = json.dumps(config)
    model = checkpoints.randomised(transformers.Gemma4AssistantForCausalLM(transformers.AutoConfig.for_model(**config)))
    for name, buffer in model.state_dict().items():
        if name.endswith("q_norm.weight"):  # as in the real ones, since scores are not scaled
            buffer.mul_(0.3)
        elif name.endswith("layer_scalar"):
            buffer.uniform_(0.6, 1.2)
        elif name.endswith("token_ordering"):
            buffer.copy_(torch.randperm(len(buffer)))
    model.bfloat16().save_pretrained(folder)
    (folder / "config.json").write_text(published)
    (folder / "generation_config.json").write_text('{"is_assistant": true, "num_assistant_tokens": 6}')
    checkpoints.write_tokenizer(folder)
    return folder


def assistant_reference(folder, target):
    """Give a function as `mtp_reference` does."""
    model = transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32).model.language_model
    head = transformers.Gemma4AssistantForCausalLM.from_pretrained(folder, dtype=torch.float32)
    outputs_of = cache(lambda ids: model(torch.tensor([ids]), use_cache=False, return_shared_kv_states=True))

    @torch.no_grad()
    def logits(ids, known, guesses):
        read = outputs_of(tuple(ids))
        caches = {kind: tuple(half[:, :, : known - 1] for half in pair) for kind, pair in read.shared_kv_states.items()}
        state = read.last_hidden_state[:, known - 2, None]
        for token in [ids[known - 1], *guesses]:
            joined = torch.cat([model.embed_tokens(torch.tensor([[token]])), state], dim=-1)
            guessed = head(inputs_embeds=joined, position_ids=torch.tensor([[known - 1]]), shared_kv_states=caches)
            state = guessed.last_hidden_state
        return guessed.logits[0, 0].numpy()

    return logits
