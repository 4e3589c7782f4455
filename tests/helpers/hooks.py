"""Edits, the lens and patching, done with forward hooks in transformers. These are what ours must equal."""

from contextlib import ExitStack, contextmanager

import numpy as np
import torch


def decoder_of(model):
    """Its layers, and its final norm."""
    if hasattr(model, "transformer"):
        return model.transformer.h, model.transformer.ln_f
    decoder = getattr(model.model, "language_model", model.model)
    return decoder.layers, decoder.norm


def module_for(model, name):
    """Find the module whose output has this landmark's values, or for heads whose input has."""
    _, layer, kind = name.split(".")
    block = decoder_of(model)[0][int(layer)]
    attention = next(getattr(block, each) for each in ("attn", "self_attn", "linear_attn") if hasattr(block, each))
    projection = next(getattr(attention, each) for each in ("c_proj", "o_proj", "out_proj") if hasattr(attention, each))
    if hasattr(block, "post_feedforward_layernorm"):  # Gemma norms what a sublayer adds
        adding = {"attention_out": block.post_attention_layernorm, "mlp_out": block.post_feedforward_layernorm}
    else:
        adding = {"attention_out": projection, "mlp_out": block.mlp}
    return (adding | {"residual": block, "heads": projection})[kind]


@contextmanager
def hooked(module, change, on_input=False):
    """`change` alters a copy of the module's output, or of its input, in place."""

    def changed(values):
        first, *others = values if isinstance(values, tuple) else [values]
        first = first.clone()
        change(first)
        return (first, *others) if isinstance(values, tuple) else first

    if on_input:
        handle = module.register_forward_pre_hook(lambda _, inputs: changed(inputs))
    else:
        handle = module.register_forward_hook(lambda _, inputs, output: changed(output))
    try:
        yield
    finally:
        handle.remove()


@torch.no_grad()
def logits_with(model, ids, changes=()):
    """Give the reference's logits under `changes`, which are pairs of a landmark and a function for `hooked`."""
    with ExitStack() as stack:
        for name, change in changes:
            stack.enter_context(hooked(module_for(model, name), change, on_input=name.endswith("heads")))
        return model(torch.tensor([ids])).logits[0]


def values_of(model, ids, kind):
    """Each layer's values, as [1, tokens, channels], and the logits."""
    seen = []
    logits = logits_with(model, ids, [(f"layers.{n}.{kind}", seen.append) for n in range(len(decoder_of(model)[0]))])
    return seen, logits


@torch.no_grad()
def lens(model, ids):
    """Log-probabilities by layer, position and token."""
    residuals, _ = values_of(model, ids, "residual")
    logits = model.lm_head(decoder_of(model)[1](torch.cat(residuals)))
    cap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
    return ((logits / cap).tanh() * cap if cap else logits).log_softmax(-1)


def lens_error(result, model):
    expected = lens(model, result["tokens"])
    found = torch.tensor(result["layers"])
    errors = [
        found[..., 1] - expected.gather(-1, found[..., 0].long()),
        found[..., 1] - expected.topk(found.shape[2]).values,
    ]
    return max(error.abs().max().item() for error in errors)


def patch_error(result, model, source_model=None, places=None):
    """Give the largest error in a sweep: of all its trials, or of these pairs of a layer and a column."""

    def measure(logits):
        if "versus" in result:
            return (logits[-1, result["answer"]] - logits[-1, result["versus"]]).item()
        return logits[-1].log_softmax(-1)[result["answer"]].item()

    over = result["over"]
    source, source_logits = values_of(source_model or model, result["from_tokens"], over)
    errors = [result["source"] - measure(source_logits), result["base"] - measure(logits_with(model, result["tokens"]))]
    every = [(layer, column) for layer, row in enumerate(result["effects"]) for column in range(len(row))]
    for layer, column in places or every:
        width = source[layer].shape[-1] // len(result["effects"][layer])
        index = (..., slice(column * width, (column + 1) * width)) if over == "heads" else (0, column)

        def change(values, index=index, given=source[layer]):
            values[index] = given[index]

        patched = logits_with(model, result["tokens"], [(f"layers.{layer}.{over}", change)])
        errors.append(result["effects"][layer][column] - measure(patched))
    return max(map(abs, errors))


def answer_error(result, model, changes):
    """Give the largest error in the log-probabilities of an edited answer, which comes as JSON."""
    found = torch.tensor(result["logprobs"])
    ids = result["prompt_ids"] + result["token_ids"][:-1]
    expected = logits_with(model, ids, changes)[-len(found) :].log_softmax(-1)
    errors = [
        found[..., 1] - expected.gather(1, found[..., 0].long()),
        found[..., 1] - expected.topk(found.shape[1]).values,
    ]
    return max(error.abs().max().item() for error in errors)


def kinds_of_edit(model, prompt_tokens, head_width, size=1.0):
    """By name: an edit as the command takes it, and the same as changes for `logits_with`. Files are written here."""
    layers = len(decoder_of(model)[0])
    width = model.config.get_text_config().hidden_size
    generator = torch.Generator().manual_seed(0)
    vector, rows, head = (size * torch.randn(shape, generator=generator) for shape in [width, (3, width), head_width])
    for name, values in {"vector": vector, "rows": rows, "head": head}.items():
        np.save(f"{name}.npy", values.numpy())
    last, middle, end = layers - 1, layers // 2, prompt_tokens
    second_head = slice(head_width, 2 * head_width)
    return {
        "zero a head": ("layers.0.heads[head=1] = 0", [("layers.0.heads", lambda x: x[..., second_head].zero_())]),
        "scale a token": (
            f"layers.{middle}.mlp_out[token=-1] *= -3",
            [(f"layers.{middle}.mlp_out", lambda x: x[:, end - 1].mul_(-3))],
        ),
        "add a vector": (
            "layers.*.residual += vector.npy:0.25",
            [(f"layers.{n}.residual", lambda x: x.add_(0.25 * vector)) for n in range(layers)],
        ),
        "replace rows": (
            "layers.0.attention_out[token=2:5] = rows.npy",
            [("layers.0.attention_out", lambda x: x[:, 2:5].copy_(rows))],
        ),
        "some iterations": (
            f"layers.{last}.attention_out[iteration=1:3] += vector.npy",
            [(f"layers.{last}.attention_out", lambda x: x[:, end : end + 2].add_(vector))],
        ),
        "a head at some tokens": (
            "layers.0.heads[head=1,token=-2:] = head.npy:2",
            [("layers.0.heads", lambda x: x[:, end - 2 :, second_head].copy_(2 * head))],
        ),
    }
