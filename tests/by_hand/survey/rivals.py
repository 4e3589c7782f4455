"""The jobs that are Python programs: the peers', and those of jz's API and server. Each imports only what it needs.

usage: python rivals.py FUNCTION ARGUMENT...
"""

import sys
from contextlib import contextmanager
from pathlib import Path

THREADS = 2
TOGETHER = 16


def lines(file):
    return Path(file).read_text().splitlines()


def jz_generate(rows, tokens):
    import jiuzhang_cli

    model = jiuzhang_cli.load("smollm2")
    for prompt in lines(rows):
        model.generate(prompt, raw=True, max_tokens=int(tokens), ignore_eos=True, no_lookahead=True)


@contextmanager
def serving():
    """Run the server, and give a function that asks it for a completion."""
    import json
    import subprocess
    from http.client import HTTPConnection
    from urllib.parse import urlsplit

    def ask(prompt, tokens, n=1):
        connection = HTTPConnection(address)
        body = {"prompt": prompt, "max_tokens": tokens, "n": n, "ignore_eos": True, "temperature": 0 if n == 1 else 1}
        connection.request("POST", "/v1/completions", json.dumps(body))
        assert json.load(connection.getresponse())["usage"]["completion_tokens"] == n * tokens

    with subprocess.Popen(["jz", "serve", "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            address = urlsplit(server.stdout.readline()).netloc
            yield ask
        finally:
            server.kill()


def jz_server(rows, tokens):
    from concurrent.futures import ThreadPoolExecutor

    with serving() as ask:
        list(ThreadPoolExecutor(TOGETHER).map(lambda prompt: ask(prompt, int(tokens)), lines(rows)))


def jz_copies(file, of_the_file, of_a_word):
    """Ask for so many one-token answers to a file's text, and then for so many to one word."""
    with serving() as ask:
        ask(Path(file).read_text(), 1, int(of_the_file))
        ask("Frogs", 1, int(of_a_word))


def open_llama(gguf, **settings):
    from llama_cpp import Llama

    return Llama(gguf, n_threads=THREADS, n_threads_batch=THREADS, flash_attn=True, verbose=False, **settings)


def llama_generate(gguf, rows, tokens):
    model = open_llama(gguf)
    for prompt in lines(rows):
        list(zip(range(int(tokens)), model.generate(model.tokenize(prompt.encode()), temp=0), strict=False))


def llama_chat(gguf, rows, tokens):
    model = open_llama(gguf, n_ctx=2048, chat_format="chatml")
    messages = []
    for turn in lines(rows):
        messages.append({"role": "user", "content": turn})
        reply = model.create_chat_completion(messages, max_tokens=int(tokens), temperature=0)
        messages.append(reply["choices"][0]["message"])


def llama_score(gguf, file):
    import numpy as np

    model = open_llama(gguf, n_ctx=2560, logits_all=True)
    ids = model.tokenize(Path(file).read_bytes())
    model.eval(ids)
    scores = model.scores[: len(ids) - 1]
    print(
        np.mean(
            [
                np.log(np.exp(row - row.max()).sum()) + row.max() - row[token]
                for row, token in zip(scores, ids[1:], strict=True)
            ]
        )
    )


def llama_batch(gguf, rows, tokens):
    """Sixteen sequences at a time, through llama.cpp's own batches."""
    import llama_cpp as llama
    import numpy as np

    model = open_llama(gguf, n_ctx=16)
    settings = llama.llama_context_default_params()
    settings.n_ctx = settings.n_batch = 2048
    settings.n_seq_max = TOGETHER
    settings.n_threads = settings.n_threads_batch = THREADS
    context = llama.llama_init_from_model(model.model, settings)
    batch = llama.llama_batch_init(2048, 0, 1)
    prompts = [model.tokenize(prompt.encode()) for prompt in lines(rows)]
    for first in range(0, len(prompts), TOGETHER):
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        texts = prompts[first : first + TOGETHER]
        for step in range(int(tokens)):
            places = [
                (number, at) for number, ids in enumerate(texts) for at in range(len(ids) - 1 if step else 0, len(ids))
            ]
            batch.n_tokens = len(places)
            for index, (number, at) in enumerate(places):
                batch.token[index] = texts[number][at]
                batch.pos[index] = at
                batch.n_seq_id[index] = 1
                batch.seq_id[index][0] = number
                batch.logits[index] = at == len(texts[number]) - 1
            assert llama.llama_decode(context, batch) == 0
            logits = np.ctypeslib.as_array(llama.llama_get_logits(context), (len(texts), model.n_vocab()))
            for ids, token in zip(texts, logits.argmax(-1).tolist(), strict=True):
                ids.append(token)


def encode(rows, query=None):
    """Embed the rows with transformers, or with a query score them. Rows of like length share a batch."""
    import torch
    import transformers

    name = "cross-encoder/ms-marco-MiniLM-L6-v2" if query else "sentence-transformers/all-MiniLM-L6-v2"
    kind = transformers.AutoModelForSequenceClassification if query else transformers.AutoModel
    model = kind.from_pretrained(name, local_files_only=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, local_files_only=True)
    texts = [(query, text) if query else text for text in sorted(lines(rows), key=len)]
    with torch.inference_mode():
        for first in range(0, len(texts), 32):
            model(**tokenizer(texts[first : first + 32], padding=True, return_tensors="pt"))


def patch(prompt, other):
    """Patch each layer's residual at each token with a hook. A layer's tokens share a batch."""
    import torch
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32", local_files_only=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, local_files_only=True)
    ids, other_ids = tokenizer([prompt, other], return_tensors="pt").input_ids
    is_patched = torch.eye(len(ids), dtype=torch.bool)[..., None]
    with torch.inference_mode():
        states = model(other_ids[None], output_hidden_states=True).hidden_states[1:]
        for layer, state in zip(model.model.layers, states, strict=True):
            with layer.register_forward_hook(lambda _, __, own, state=state: torch.where(is_patched, state, own)):
                model(ids.expand(len(ids), -1), logits_to_keep=1)


def empty_plot():
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 7))
    figure.subplots()
    figure.savefig("empty.png")


def diffusers_draw(*arguments):
    """Draw with diffusers, from gen-image's options."""
    import argparse

    import diffusers
    from PIL import Image

    from jiuzhang_cli.checkpoints.sources.source import ALIASES
    from jiuzhang_cli.families.klein.oracle import KleinOracle
    from jiuzhang_cli.families.qwen_image.oracle import QwenImageOracle
    from jiuzhang_cli.families.stable_diffusion.oracle import StableDiffusionOracle

    parser = argparse.ArgumentParser()
    for flag in ("-m", "--size", "--init", "--batch", "--control"):
        parser.add_argument(flag)
    parser.add_argument("--image", action="append", type=Image.open)
    parser.add_argument("--control-image", dest="image", type=Image.open)
    parser.add_argument("--steps", dest="num_inference_steps", type=int)
    parser.add_argument("--guidance", dest="guidance_scale", type=float)
    parser.add_argument("--strength", type=float)
    settings = {name: value for name, value in vars(parser.parse_args(arguments)).items() if value is not None}
    model = settings.pop("m")
    if model == "sticker":
        pipeline = QwenImageOracle().load(ALIASES["sticker"])
        settings["size"] = "128x128"
    else:
        pipeline = (StableDiffusionOracle().load if model == "full-sd" else KleinOracle().load)(Path(model))
    if control := settings.pop("control", None):
        parts = pipeline.components | {"controlnet": diffusers.ControlNetModel.from_pretrained(control)}
        pipeline = diffusers.StableDiffusionControlNetPipeline(**parts, requires_safety_checker=False)
    if init := settings.pop("init", None):
        pipeline = diffusers.StableDiffusionImg2ImgPipeline(**pipeline.components, requires_safety_checker=False)
        settings["image"] = Image.open(init)
    if size := settings.pop("size", None):
        settings["width"], settings["height"] = map(int, size.split("x"))
    for prompt in lines(settings.pop("batch")) if "batch" in settings else ["a frog on a lily"]:
        for image in pipeline(prompt=prompt, **settings).images:
            image.save("out.png")


def meta_run(folder, tokens):
    """Make one pass on the meta device and count its arithmetic, which is transformers' nearest to a dry run."""
    import torch
    import transformers
    from torch.utils.flop_counter import FlopCounterMode

    with torch.device("meta"), FlopCounterMode(display=False):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
        model(torch.zeros(1, int(tokens), dtype=torch.long))


def dense_mask(side, action):
    """Build the rule's mask as one NumPy expression."""
    import numpy as np

    image_ids = np.repeat(np.int8([-1, 0, 1]), [50, int(side) ** 2, int(side) ** 2])
    mask = np.tri(len(image_ids), dtype=bool) | ((image_ids[:, None] == image_ids) & (image_ids >= 0))
    if action == "save":
        np.save("mask.npy", mask)
    else:
        assert np.array_equal(np.load("mask.npy"), mask)


def parse(*logs):
    import json

    for log in logs:
        for line in lines(log):
            json.loads(line)


globals()[sys.argv[1]](*sys.argv[2:])
