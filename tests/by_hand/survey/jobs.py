"""Each job as a shell command, in a small size and a large one. `inputs.py` writes the files that they name."""

from typing import NamedTuple

PEERS = ("llama.cpp", "llama-cpp-python", "diffusers", "transformers", "NumPy", "hf")
RIVALS = 'python -P "$RIVALS"'
EXACTLY = "--ignore-eos --no-lookahead -n"


class Job(NamedTuple):
    name: str
    ours: str
    rival: str  # one of the peers, or else a limit: the same work without the feature, which cannot be beaten
    theirs: str
    warm_up: str | None = None  # a cheaper command that needs the same kernels and files as ours

    @property
    def aim(self):
        return 2 if self.rival in PEERS else 1


def text_jobs(program, gguf):
    text = "jz gen-text"
    for words, tokens in [(30, 40), (3500, 24)]:
        ours = f"{text} --raw {EXACTLY} {tokens} < {words}.txt"
        yield Job(f"gen-text, {words} words in", ours, "llama.cpp", f"{program} {gguf} {words}.txt {tokens}")
    wide = f"jz gen-text -m wide-vocabulary --ids 5,6,7 {EXACTLY}"
    for name, tokens, options in [
        ("top-k", 40, "--top-k 40"),
        ("top-p, log-probabilities", 300, "--top-p 0.95 --repetition-penalty 1.1 --logprobs 5 --json"),
    ]:
        yield Job(f"sampling from 262,144, {name}", f"{wide} {tokens} {options}", "greedy", f"{wide} {tokens}")
    for size in ("small", "large"):
        ours = f"{text} 'List some ponds.' --schema {size}.schema.json -n 2000 --no-lookahead --json -o answer.json"
        count = r"""$(grep -oP '"token_ids": \[\K[^]]*' answer.json | wc -w)"""
        yield Job(f"schema, {size}", ours, "no schema", f"{text} 'List some ponds.' {EXACTLY} {count}")
    for rows in (5, 120):
        batch = f"{text} --raw {EXACTLY} 24 --batch {rows}-rows.txt"
        yield Job(f"batch, {rows} rows", batch, "llama-cpp-python", f"{RIVALS} llama_batch {gguf} {rows}-rows.txt 24")
        yield Job(f"serve, {rows} requests", f"{RIVALS} jz_server {rows}-rows.txt 24", "a batch", batch)
    for turns in (2, 12):
        ours = f"jz chat -n 24 --temperature 0 < {turns}-rows.txt"
        yield Job(f"chat, {turns} turns", ours, "llama-cpp-python", f"{RIVALS} llama_chat {gguf} {turns}-rows.txt 24")
        calls = f"{turns}-rows.txt 24"
        ours = f"{RIVALS} jz_generate {calls}"
        yield Job(f"API, {turns} answers", ours, "llama-cpp-python", f"{RIVALS} llama_generate {gguf} {calls}")
    for words in (30, 1200):
        ours = f"jz score {words}.txt"
        yield Job(f"score, {words} words", ours, "llama-cpp-python", f"{RIVALS} llama_score {gguf} {words}.txt")


def picture_job(name, options, warm_up=None):
    """`rivals.py` reads the same options."""
    command = "jz gen-image 'a frog on a lily' --seed 1 -o out.png"
    warm_up = warm_up and f"{command} {warm_up}"
    return Job(name, f"{command} {options}", "diffusers", f"{RIVALS} diffusers_draw {options}", warm_up)


def picture_jobs():
    yield picture_job("sticker", "-m sticker")
    yield picture_job("sticker, 24 of them", "-m sticker --count 24")
    for rows in (2, 120):
        theirs = f"{RIVALS} diffusers_draw -m sticker --batch {rows}-rows.txt"
        yield Job(f"API, {rows} stickers", f"{RIVALS} jz_draw {rows}-rows.txt", "diffusers", theirs)
    ours = "rm -rf pictures; jz gen-image --batch 120-rows.txt -o pictures"
    yield Job("batch, 120 stickers", ours, "diffusers", theirs, "true")
    small = "-m full-sd --size 320x192 --steps 2"
    yield picture_job("Stable Diffusion, 320x192", small)
    yield picture_job("Stable Diffusion, 1024x1024", "-m full-sd --size 1024x1024 --steps 1 --guidance 1", small)
    for rank in (4, 128):
        yield picture_job(f"LoRA, rank {rank}", f"{small} --lora rank-{rank}.safetensors", small)
    for size in ("200x136", "640x448"):
        options = f"-m full-sd --init {size}.png --strength 0.5 --steps 2"
        yield picture_job(f"image to image, {size}", options, small)
    klein = "-m wide-klein --size 256x256 --steps 2"
    yield picture_job("references, one small", f"{klein} --image 200x136.png")
    yield picture_job("references, two", f"{klein} --image 200x136.png --image 640x448.png", "--help")
    for name, options in [("320x192", small), ("448x448", "-m full-sd --size 448x448 --steps 3")]:
        whole = f"jz gen-image frog -o out.png {options}"
        yield Job(f"streamed weights, {name}", f"{whole} --max-memory 1500MiB", "resident", whole, "true")


def inspection_jobs():
    for tokens in (4, 150):
        run = f"gen-text Frogs {EXACTLY} {tokens}"
        yield Job(f"trace, {tokens} tokens", f"jz trace {run}", "untraced", f"jz {run}")
        logged = f"jz trace --stats --log {tokens}.jsonl {run}"
        yield Job(f"trace with statistics and a log, {tokens} tokens", logged, "untraced", f"jz {run}")
        logs = f"{tokens}.jsonl {tokens}.jsonl"
        diff = f"jz trace diff {logs}"
        yield Job(f"trace diff, {tokens} tokens", diff, "parsing", f"{RIVALS} parse {logs}", f"{logged}; {diff}")
    run = "gen-image frog -o out.png -m full-sd --size 320x192 --steps 2"
    yield Job("trace, Stable Diffusion", f"jz trace {run}", "untraced", f"jz {run}", "true")
    for tokens in (8, 4000):
        ours = f"jz trace --dry-run gen-text -m wide-vocabulary --ids 5,6,7 -n {tokens}"
        yield Job(f"dry run, {tokens} tokens", ours, "transformers", f"{RIVALS} meta_run wide-vocabulary {tokens}")
    for side in (4, 72):
        layout = f"text:50,img0:{side}x{side},target:{side}x{side}"
        name = f"{50 + 2 * side * side} tokens"
        theirs = f"{RIVALS} dense_mask {side}"
        yield Job(f"mask, {name}", f"jz mask --segments {layout} -o mask.npy", "NumPy", f"{theirs} save")
        yield Job(
            f"mask --against, {name}", f"jz mask --segments {layout} --against mask.npy", "NumPy", f"{theirs} check"
        )
        yield Job(f"mask --from, {name}", "jz mask --from mask.npy", "NumPy", f"{theirs} check")
    yield Job("models", "jz models", "hf", "hf cache ls")
    yield Job(
        "pull, when cached", "jz pull smollm2", "hf", "hf download HuggingFaceTB/SmolLM2-135M-Instruct config.json"
    )


def all_jobs(program, gguf):
    return [*text_jobs(program, gguf), *picture_jobs(), *inspection_jobs()]
