"""Each job as a shell command, in a small size and a large one. `inputs.py` writes the files that they name."""

from typing import NamedTuple

# jz aims at twice the speed of these. Any other rival is a limit: the same work without the feature.
PEERS = ("llama.cpp", "llama-cpp-python", "diffusers", "transformers", "NumPy", "hf", "no draft")
PARTS = ("generation", "serving", "inspection", "drawing", "full-size")
RIVALS = 'python -P "$RIVALS"'
EXACTLY = "--ignore-eos --no-lookahead -n"
TEXT = "jz gen-text"
DRAW = "jz gen-image 'a frog on a lily' --seed 1 -o out.png"
# The count of tokens in the answer that jz has just written, so that its limit can write as many.
AS_MANY = r"""$(grep -oP '"token_ids": \[\K[^]]*' answer.json | wc -w)"""


class Job(NamedTuple):
    name: str
    ours: str
    rival: str
    theirs: str
    warm_up: str | None = None  # a cheaper command that needs the same kernels and files as ours

    @property
    def aim(self):
        return 2 if self.rival in PEERS else 1


def generation_jobs(program, gguf):
    for words, tokens in [(30, 40), (2000, 24)]:
        ours = f"{TEXT} --raw {EXACTLY} {tokens} < {words}.txt"
        yield Job(f"gen-text, {words} words in", ours, "llama.cpp", f"{program} {gguf} {words}.txt {tokens}")
    for tokens in (12, 150):
        ours = f"{TEXT} -m {gguf} --raw {EXACTLY} {tokens} < 6.txt"
        yield Job(f"GGUF file, {tokens} tokens out", ours, "llama.cpp", f"{program} {gguf} 6.txt {tokens}")
    wide = f"{TEXT} -m wide-vocabulary --ids 5,6,7 {EXACTLY}"
    for name, tokens, options in [
        ("top-k", 40, "--top-k 40"),
        ("top-p and logprobs", 150, "--top-p 0.95 --repetition-penalty 1.1 --logprobs 5 --json"),
    ]:
        yield Job(f"sampling from 262,144, {name}", f"{wide} {tokens} {options}", "greedy", f"{wide} {tokens}")
    ask = f"{TEXT} 'List some ponds.'"
    saved = "-n 2000 --no-lookahead --json -o answer.json"
    for name, size in [("1 object", "small"), ("12 objects", "large")]:
        ours = f"{ask} --schema {size}.schema.json {saved}"
        yield Job(f"schema, {name}", ours, "no schema", f"{ask} {EXACTLY} {AS_MANY}")
    for tools in (2, 20):
        ours = f"{ask} --tools {tools}-tools.json --tool-choice required {saved}"
        theirs = f"{ask} {EXACTLY} {AS_MANY} < {tools}-tools.json"
        yield Job(f"tool call, {tools} tools", ours, "the tools as text", theirs)
    for tokens in (32, 80):
        ours = f"{TEXT} -m smollm2-1.7b 'How do I count the lines of a file in Python?' --ignore-eos -n {tokens}"
        yield Job(f"draft model, {tokens} tokens", ours, "no draft", f"{ours} --draft none")
    for rank, tokens, options in [(4, 16, ""), (32, 250, "--quant q4")]:
        plain = f"{ask} {EXACTLY} {tokens} {options}"
        name = f"text LoRA, rank {rank}, {tokens} tokens{' in 4 bits' * bool(options)}"
        yield Job(name, f"{plain} --lora adapter-{rank}", "no LoRA", plain)
    for name, layers, tokens in [("1 layer", "9", 16), ("30 layers", "*", 150)]:
        plain = f"{ask} {EXACTLY} {tokens}"
        ours = f"{plain} --edit 'layers.{layers}.heads[head=2] *= 0.5'"
        yield Job(f"edit of {name}, {tokens} tokens", ours, "no edit", plain)


def serving_jobs(gguf):
    for rows in (5, 48):
        batch = f"{TEXT} --raw {EXACTLY} 24 --batch {rows}-rows.txt"
        yield Job(f"batch, {rows} rows", batch, "llama-cpp-python", f"{RIVALS} llama_batch {gguf} {rows}-rows.txt 24")
        yield Job(f"serve, {rows} requests", f"{RIVALS} jz_server {rows}-rows.txt 24", "a batch", batch)
    for copies, words in [(4, 30), (128, 1200)]:
        ours = f"{RIVALS} jz_copies {words}.txt {copies} 1"
        theirs = f"{RIVALS} jz_copies {words}.txt 1 {copies - 1}"
        yield Job(f"serve, n={copies} on {words} words", ours, "the copies on one word", theirs)
    for rows in (5, 120):
        batch = f"rm -f results.*; {TEXT} --raw {EXACTLY} 2 --batch"
        ours = f"{batch} {rows}-rows.csv '{{verb}} {{words}}' -o results.csv"
        yield Job(f"template and CSV, {rows} rows", ours, "plain lines", f"{batch} {rows}-rows.txt -o results.jsonl")
    for turns in (2, 12):
        rows = f"{turns}-rows.txt 24"
        ours = f"jz chat -n 24 --temperature 0 < {turns}-rows.txt"
        yield Job(f"chat, {turns} turns", ours, "llama-cpp-python", f"{RIVALS} llama_chat {gguf} {rows}")
        ours = f"{RIVALS} jz_generate {rows}"
        yield Job(f"Python, {turns} answers", ours, "llama-cpp-python", f"{RIVALS} llama_generate {gguf} {rows}")
    for words in (30, 1200):
        ours = f"jz score {words}.txt"
        yield Job(f"score, {words} words", ours, "llama-cpp-python", f"{RIVALS} llama_score {gguf} {words}.txt")
    for rows in (2, 600):
        file = f"{rows}-rows.txt"
        ours = f"rm -f vectors.*; jz embed --batch {file} -o vectors.npy"
        yield Job(f"embed, {rows} texts", ours, "transformers", f"{RIVALS} encode {file}")
        yield Job(f"rank, {rows} texts", f"jz rank loops {file}", "transformers", f"{RIVALS} encode {file} loops")


def tracing_jobs():
    for tokens in (4, 150):
        run = f"gen-text Frogs {EXACTLY} {tokens}"
        trace = f"jz trace {run}"
        yield Job(f"trace, {tokens} tokens", trace, "untraced", f"jz {run}")
        logged = f"jz trace --stats --log {tokens}.jsonl {run}"
        yield Job(f"trace --stats --log, {tokens} tokens", logged, "untraced", f"jz {run}")
        logs = f"{tokens}.jsonl {tokens}.jsonl"
        yield Job(f"trace diff, {tokens} tokens", f"jz trace diff {logs}", "parsing", f"{RIVALS} parse {logs}")
        ours = f"jz trace --plot levels.png {run}"
        yield Job(f"trace --plot, {tokens} tokens", ours, "trace and an empty plot", f"{trace}; {RIVALS} empty_plot")
        yield Job(f"trace --graph, {tokens} tokens", f"jz trace --graph plan.dot {run}", "trace", trace)
    for steps in (2, 30):
        run = f"gen-image frog -o out.png --steps {steps}"
        yield Job(f"trace --film, {steps} steps", f"jz trace --film film.gif {run}", "trace", f"jz trace {run}")
    for tokens in (8, 4000):
        ours = f"jz trace --dry-run gen-text -m wide-vocabulary --ids 5,6,7 -n {tokens}"
        theirs = f"{RIVALS} meta_run wide-vocabulary {tokens}"
        yield Job(f"trace --dry-run, {tokens} tokens", ours, "transformers", theirs, "true")


def inspection_jobs():
    yield from tracing_jobs()
    for words in (6, 200):
        ours = f"jz lens --raw < {words}.txt"
        yield Job(f"lens, {words} words", ours, "one token", f"{TEXT} --raw -n 1 < {words}.txt")
    for name, rest in [("3 tokens", " is in"), ("9 tokens", " is a large and very old city in")]:
        ours = f"jz patch --raw ' Rome{rest}' --from ' Paris{rest}' --answer ' France'"
        yield Job(f"patch, {name}", ours, "transformers", f"{RIVALS} patch ' Rome{rest}' ' Paris{rest}'")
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


def against_diffusers(name, options, warm_up=None):
    """Make a job whose rival reads the same options."""
    return Job(name, f"{DRAW} {options}", "diffusers", f"{RIVALS} diffusers_draw {options}", warm_up)


def drawing_jobs():
    yield against_diffusers("sticker", "-m sticker")
    ours = "rm -rf pictures; jz gen-image --batch 48-rows.txt -o pictures"
    theirs = f"{RIVALS} diffusers_draw -m sticker --batch 48-rows.txt"
    yield Job("sticker, a batch of 48", ours, "diffusers", theirs, "true")
    for name, count, references in [("1 small reference", 1, ["200x136"]), ("2 references", 8, ["200x136", "640x448"])]:
        plain = f"{DRAW} --count {count}"
        ours = plain + "".join(f" --image {size}.png" for size in references)
        yield Job(f"sticker edit, {name}, --count {count}", ours, "no reference", plain)
    klein = "-m wide-klein --steps 2"
    yield against_diffusers("klein, 1 reference", f"{klein} --size 128x128 --image 200x136.png")
    for size in ("128x96", "384x256"):
        ours = f"{DRAW} {klein} --size {size} --init 640x448.png --strength 1"
        yield Job(f"klein --init, {size}", ours, "from noise", f"{DRAW} {klein} --size {size}")


def full_size_jobs():
    small = "-m full-sd --size 192x128 --steps 2"
    one_step = "-m full-sd --steps 1 --guidance 1"
    yield against_diffusers("Stable Diffusion, 192x128", small)
    yield against_diffusers("Stable Diffusion, 448x320", f"{one_step} --size 448x320", "true")
    yield against_diffusers(
        "Stable Diffusion --init, 200x136", "-m full-sd --init 200x136.png --strength 0.5 --steps 2"
    )
    for size in ("128x64", "320x192"):
        options = f"{one_step} --size {size} --control control --control-image 640x448.png"
        yield against_diffusers(f"ControlNet, {size}", options, None if size == "128x64" else "true")
    plain = f"{DRAW} {small}"
    for rank in (4, 128):
        yield Job(f"picture LoRA, rank {rank}", f"{plain} --lora rank-{rank}.safetensors", "no LoRA", plain, "true")
    yield Job("streamed weights, 192x128", f"{plain} --max-memory 1500MiB", "all in memory", plain, "true")


def jobs_by_part(program, gguf):
    parts = generation_jobs(program, gguf), serving_jobs(gguf), inspection_jobs(), drawing_jobs(), full_size_jobs()
    return [(name, job) for name, jobs in zip(PARTS, parts, strict=True) for job in jobs]
