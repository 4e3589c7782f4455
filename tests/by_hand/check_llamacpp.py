"""Times jz and llama.cpp on one GGUF file, in turns. It needs llama-cpp-python, and is no part of the test suite.

    python -m tests.by_hand.check_llamacpp FILE.gguf [ROUNDS]
    python -m tests.by_hand.check_llamacpp --make Q4_K_M FILE.gguf     writes the 1B shape with random blocks; or Q8_0
    python -m tests.by_hand.check_llamacpp --kl FILE.gguf ORIGINAL     each engine's divergence from the original

Speed does not depend on what a cache holds, so the long context is filled with copies and not computed.
"""

import ctypes
import json
import statistics
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import numpy as np

import jiuzhang_cli
from jiuzhang_cli.machines.blocks import GGUF_BLOCKS
from jiuzhang_cli.text.capacity import Capacity
from tests.helpers.processes import SAMPLES

SHAPE = SAMPLES / "llama-1b-shape/config.json"
THREADS = 2
PROMPT = list(range(100, 612))
LONG = 4096
TOGETHER = 16
# Each work's count of tokens in one turn.
TOKENS = {"prefill": len(PROMPT), "decode": 8, "decode at 4,096": 4, "16 together": 2 * TOGETHER}


def random_blocks(type_name, rows, columns):
    """Some rows of random bits, repeated. Their scales give weights of about 0.02."""
    block = GGUF_BLOCKS[type_name]
    blocks = np.random.default_rng(rows).integers(0, 256, (257, columns // block.columns, block.nbytes), np.uint8)
    scale = {"Q8_0": 3e-4, "Q4_K": 8e-5, "Q6_K": 1.5e-5}[type_name]
    for start, value in ((block.scale, scale), (block.offset, 7.5 * scale)):
        if start is not None:
            blocks[..., start : start + 2] = np.array([value], np.float16).view(np.uint8)
    return np.resize(blocks, (rows, blocks[0].size))


def make(mix, path):
    """Q4_K_M has Q6_K for the embedding, and for the values and the way down in half of the layers."""
    config = json.loads(SHAPE.read_text())
    width, inner, layers = config["hidden_size"], config["intermediate_size"], config["num_hidden_layers"]
    keys = width * config["num_key_value_heads"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(width)
    writer.add_block_count(layers)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(1e-5)
    add_byte_vocabulary(writer, config["vocab_size"])

    def add_matrix(name, rows, columns, is_finer=False):
        type_name = mix if mix == "Q8_0" else "Q6_K" if is_finer else "Q4_K"
        blocks = random_blocks(type_name, rows, columns)
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType[type_name])

    add_matrix("token_embd", config["vocab_size"], width, is_finer=True)
    writer.add_tensor("output_norm.weight", np.ones(width, np.float32))
    for layer in range(layers):
        is_finer = layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(width, np.float32))
        for name, rows in {"attn_q": width, "attn_k": keys, "attn_output": width, "ffn_gate": inner}.items():
            add_matrix(f"blk.{layer}.{name}", rows, width)
        add_matrix(f"blk.{layer}.ffn_up", inner, width)
        add_matrix(f"blk.{layer}.attn_v", keys, width, is_finer)
        add_matrix(f"blk.{layer}.ffn_down", width, inner, is_finer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_byte_vocabulary(writer, size):
    """The bytes, and then merges of two and of three signs, so that it takes as long to read as a real one."""
    printable = [chr(code) for code in [*range(33, 127), *range(161, 173), *range(174, 256)]]
    tokens = printable + [chr(256 + index) for index in range(256 - len(printable))]
    pairs = [(first, second) for first in printable[:94] for second in printable[:94]]
    pairs += [(first + second, third) for first, second in pairs[: size // 94] for third in printable[:94]]
    del pairs[size - len(tokens) - 1 :]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*tokens, *map("".join, pairs), "<|endoftext|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * (size - 1) + [gguf.TokenType.CONTROL])
    writer.add_token_merges(list(map(" ".join, pairs)))
    writer.add_bos_token_id(size - 1)
    writer.add_eos_token_id(size - 1)


class Ours:
    def __init__(self, path):
        text = jiuzhang_cli.load(path, threads=THREADS).text
        self.alone = text.load(Capacity(len(PROMPT), LONG + 64))
        self.together = text.load(Capacity(1, 64, TOGETHER))
        for state in self.alone.caches.states.values():
            state.buffer.numpy()[...] = np.random.default_rng(0).normal(size=state.buffer.shape[-1])

    def hold(self, length):
        self.alone.lengths.fill(length)
        for state in self.alone.caches.states.values():
            state.lengths[0] = length
        self.together.lengths.fill(0)
        if not self.alone.caches.can_rewind:
            self.alone.empty(0)
            for slot in range(TOGETHER):
                self.together.empty(slot)

    def prefill(self):
        return self.alone.prefill(PROMPT)

    def step(self, position, sequences):
        return (self.alone if sequences == 1 else self.together).advance(PROMPT[:sequences])


class Theirs:
    def __init__(self, model, flash_attention):
        settings = llama.llama_context_default_params()
        settings.n_ctx = LONG + 256
        settings.n_batch = len(PROMPT)
        settings.n_seq_max = TOGETHER
        settings.kv_unified = True
        settings.n_threads = settings.n_threads_batch = THREADS
        settings.flash_attn_type = flash_attention
        self.context = llama.llama_init_from_model(model, settings)
        self.memory = llama.llama_get_memory(self.context)
        self.batch = llama.llama_batch_init(len(PROMPT), 0, 1)
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def hold(self, length):
        llama.llama_memory_clear(self.memory, False)
        if not length:
            return
        piece = 32
        self.feed([(position, 1) for position in range(piece)], 1)
        size = llama.llama_state_seq_get_size(self.context, 1)
        state = (ctypes.c_uint8 * size)()
        llama.llama_state_seq_get_data(self.context, state, size, 1)
        for start in range(0, length, piece):
            llama.llama_state_seq_set_data(self.context, state, size, 1)
            llama.llama_memory_seq_add(self.memory, 1, -1, -1, start)
            llama.llama_memory_seq_cp(self.memory, 1, 0, -1, -1)
        llama.llama_memory_seq_rm(self.memory, 1, -1, -1)
        self.step(length, 1)  # which applies the shifts, outside the timing
        llama.llama_memory_seq_rm(self.memory, 0, length, -1)

    def feed(self, places, outputs):
        self.batch.n_tokens = len(places)
        for index, (position, sequence) in enumerate(places):
            self.batch.token[index] = PROMPT[index]
            self.batch.pos[index] = position
            self.batch.n_seq_id[index] = 1
            self.batch.seq_id[index][0] = sequence
            self.batch.logits[index] = index >= len(places) - outputs
        assert llama.llama_decode(self.context, self.batch) == 0
        return np.ctypeslib.as_array(llama.llama_get_logits(self.context), (outputs, self.vocabulary))

    def prefill(self):
        return self.feed([(position, 0) for position in range(len(PROMPT))], 1)

    def step(self, position, sequences):
        return self.feed([(position, sequence) for sequence in range(sequences)], sequences)


def rate(engine, work):
    """In tokens a second, with the best token chosen after each step."""
    held = LONG if work == "decode at 4,096" else 0
    sequences = TOGETHER if work == "16 together" else 1
    engine.hold(held)
    time.sleep(0.03)  # the other engine's threads stop spinning
    start = time.perf_counter()
    if work == "prefill":
        engine.prefill().argmax(-1)
    else:
        for step in range(TOKENS[work] // sequences):
            engine.step(held + step, sequences).argmax(-1)
    return TOKENS[work] / (time.perf_counter() - start)


def compare(path, rounds=3):
    """The first round also finds whether llama.cpp is faster at each work with flash attention or without."""
    global llama
    import llama_cpp as llama

    silent = llama.llama_log_callback(lambda *_: None)
    llama.llama_log_set(silent, None)
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    peers = [Theirs(model, flash_attention) for flash_attention in (0, 1)]
    ours = Ours(path)
    for engine in (ours, *peers):
        engine.hold(0)
        engine.step(0, 1)
        engine.hold(0)
        engine.step(0, TOGETHER)
    ours.hold(0)
    ours.prefill()
    print(f"{Path(path).name}: tokens/s for jz, for llama.cpp, and the median ratio")
    for work in TOKENS:
        if work == "decode at 4,096" and not ours.alone.caches.can_rewind:  # llama.cpp cannot copy such a context
            continue
        first_rate = rate(ours, work)
        first_rates = {peer: rate(peer, work) for peer in peers}
        theirs = max(first_rates, key=first_rates.get)
        turns = [(first_rate, first_rates[theirs])]
        turns += [
            (rate(ours, work), rate(theirs, work)) for _ in range(1, int(rounds) * (1 if work == "prefill" else 3))
        ]
        our_rate, their_rate = map(statistics.median, zip(*turns, strict=True))
        ratios = sorted(mine / other for mine, other in turns)
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"  {work:16}{our_rate:8.1f}{their_rate:8.1f}{statistics.median(ratios):6.2f}x  ({spread})", flush=True)


def log_softmax(logits):
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def divergence(path, original):
    """The mean over 512 tokens of Python's own manual, on one thread."""
    import llama_cpp

    ids = jiuzhang_cli.load(path).tokenize(topics["specialnames"][:4000])[:512]

    def our_logits(model):
        decoding = jiuzhang_cli.load(model, threads=1).text.load(Capacity(len(ids), len(ids), scores=True))
        return decoding.logits_at(ids, range(len(ids)))

    exact = np.stack([log_softmax(logits) for logits in our_logits(original)])
    peer = llama_cpp.Llama(path, n_ctx=len(ids), n_threads=1, n_threads_batch=1, logits_all=True, verbose=False)
    peer.eval(ids)
    for name, rows in (("jz", our_logits(path)), ("llama.cpp", peer.scores)):
        each = [np.exp(wanted) @ (wanted - log_softmax(logits)) for wanted, logits in zip(exact, rows, strict=True)]
        print(f"{name:10}{np.mean(each):.4f}")


if __name__ == "__main__":
    if sys.argv[1] == "--make":
        make(*sys.argv[2:])
    elif sys.argv[1] == "--kl":
        divergence(*sys.argv[2:])
    else:
        compare(*sys.argv[1:])
