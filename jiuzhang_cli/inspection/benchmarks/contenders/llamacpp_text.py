"""llama.cpp, through llama-cpp-python, on the benchmark's GGUF file or on a conversion of its weights."""

import ctypes
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import llama_cpp as llama
import numpy as np

from jiuzhang_cli.errors import Note, RunError
from jiuzhang_cli.inspection.benchmarks.agreement import divergence
from jiuzhang_cli.inspection.benchmarks.contenders.contender import BatchContender, TextContender
from jiuzhang_cli.inspection.benchmarks.lineups import GGUF_TYPES
from jiuzhang_cli.inspection.benchmarks.results import Figures
from jiuzhang_cli.inspection.benchmarks.workload import BATCH_SIZE, PREFILL_TOKENS, Workload
from jiuzhang_cli.inspection.child import Child

# Room in its cache past the workload's context and its decoded tokens, which is more than any run feeds it.
SPARE_POSITIONS = 896
# It warms up on this many tokens, and a long context is made of copies of them.
PIECE_TOKENS = 32
# llama.cpp's word for the first or the last position.
ALL = -1


class LlamaContext:
    """The model, with one cache that so many sequences share. llama-cpp-python's own class runs only one."""

    def __init__(self, workload: Workload, sequences: int, flash_attention: bool) -> None:
        file = Path(workload.gguf_file or Path(workload.scratch, "model.gguf"))
        if not file.exists():  # in another process, so that converting does not count towards this one's memory
            with ExitStack() as stack:
                Child("The conversion to GGUF", stack).call(
                    "benchmarks.contenders.llamacpp_text:convert", workload, file
                )
        llama.llama_backend_init()
        model_settings = llama.llama_model_default_params()
        model_settings.n_gpu_layers = 0
        self.model = llama.llama_model_load_from_file(os.fsencode(file), model_settings)
        settings = llama.llama_context_default_params()
        settings.n_ctx = workload.context + workload.decode_tokens + SPARE_POSITIONS
        settings.n_seq_max = sequences
        settings.kv_unified = True
        settings.n_threads = settings.n_threads_batch = workload.threads
        settings.flash_attn_type = int(flash_attention)
        self.context = self.model and llama.llama_init_from_model(self.model, settings)
        if not self.context:
            raise RunError(f"llama.cpp cannot load {file.name}. A newer llama-cpp-python may.")
        self.memory = llama.llama_get_memory(self.context)
        self.batch = llama.llama_batch_init(PREFILL_TOKENS, 0, 1)
        self.vocabulary = workload.vocabulary

    def run(self, tokens: Sequence[int], positions: Sequence[int], sequences: Sequence[int]) -> np.ndarray:
        """Feed the tokens, and return the logits after each sequence's last. Those last tokens must end the list."""
        outputs = len(set(sequences))
        self.batch.n_tokens = len(tokens)
        for index, token in enumerate(tokens):
            self.batch.token[index] = token
            self.batch.pos[index] = positions[index]
            self.batch.n_seq_id[index] = 1
            self.batch.seq_id[index][0] = sequences[index]
            self.batch.logits[index] = index >= len(tokens) - outputs
        if status := llama.llama_decode(self.context, self.batch):
            raise RunError(f"llama.cpp failed to decode, with status {status}.")
        return np.ctypeslib.as_array(llama.llama_get_logits(self.context), (outputs, self.vocabulary))

    def empty(self) -> None:
        llama.llama_memory_clear(self.memory, False)

    def fill_with_copies(self, piece: Sequence[int], length: int) -> None:
        """Give sequence 0 at least `length` tokens, by way of sequence 1."""
        self.run(piece, range(len(piece)), [1] * len(piece))
        size = llama.llama_state_seq_get_size(self.context, 1)
        state = (ctypes.c_uint8 * size)()
        llama.llama_state_seq_get_data(self.context, state, size, 1)
        for start in range(0, length, len(piece)):
            llama.llama_state_seq_set_data(self.context, state, size, 1)
            llama.llama_memory_seq_add(self.memory, 1, ALL, ALL, start)
            llama.llama_memory_seq_cp(self.memory, 1, 0, ALL, ALL)
        llama.llama_memory_seq_rm(self.memory, 1, ALL, ALL)


class LlamaCpp(TextContender):
    flash_attention = False

    def __init__(self, workload: Workload, note: Note) -> None:
        super().__init__(workload, note)
        self.counts_memory = workload.kind == "text"
        self.may_copy_context = bool(workload.context) and workload.can_rewind
        self.engine = LlamaContext(workload, 2 if self.may_copy_context else 1, self.flash_attention)

    def cached_tokens(self) -> int:
        return int(llama.llama_memory_seq_pos_max(self.engine.memory, 0)) + 1

    def rewind(self, length: int) -> None:
        if length:
            llama.llama_memory_seq_rm(self.engine.memory, 0, length, ALL)
        else:
            self.engine.empty()

    def feed(self, ids: list[int]) -> None:
        for start in range(0, len(ids), PREFILL_TOKENS):
            self._logits_after(ids[start : start + PREFILL_TOKENS]).argmax()

    def fill_context(self) -> None:
        """Fill the cache with copies where it can. Computing a long context takes minutes, and times the same."""
        if self.may_copy_context and llama.llama_memory_can_shift(self.engine.memory):
            self.engine.fill_with_copies(self.workload.token_ids(PIECE_TOKENS), self.workload.context)
            self.rewind(self.workload.context)
        else:
            super().fill_context()

    def warm_up(self) -> None:
        """Feed a few tokens, which is enough since llama.cpp compiles nothing."""
        if self.workload.kind == "text":
            self.return_to_context()
            self.feed(self.workload.token_ids(PIECE_TOKENS))

    def measure(self) -> Figures:
        if self.workload.kind == "quality":
            figures = divergence(self.workload, lambda token: self._logits_after([token]))
        else:
            figures = super().measure()
        return figures | {"weights": [llama.llama_model_size(self.engine.model) / 1e6]}

    def _logits_after(self, ids: list[int]) -> np.ndarray:
        cached = self.cached_tokens()
        return np.asarray(self.engine.run(ids, range(cached, cached + len(ids)), [0] * len(ids))[0])


class FlashLlamaCpp(LlamaCpp):
    flash_attention = True


class LlamaCppBatch(BatchContender):
    """llama.cpp on several prompts together, with flash attention, which is its default."""

    def __init__(self, workload: Workload, note: Note) -> None:
        super().__init__(workload, note)
        self.engine = LlamaContext(workload, BATCH_SIZE, flash_attention=True)

    def empty(self) -> None:
        self.engine.empty()

    def advance(self, tokens: list[int], position: int) -> np.ndarray:
        return self.engine.run(tokens, [position] * BATCH_SIZE, range(BATCH_SIZE))


def convert(workload: Workload, target: Path) -> None:
    """Write the benchmark's weights as a GGUF file, and have llama.cpp itself quantise them."""
    from jiuzhang_cli.checkpoints.gguf.writing import write_gguf
    from jiuzhang_cli.checkpoints.weights import manifest
    from jiuzhang_cli.model import Model
    from jiuzhang_cli.models.text import Sizes

    model = Model(workload.model, workload.with_options(quant="none").options)
    (part,) = model.text.parts(Sizes(1, 1), None, advice="")
    (weights,) = model.session.weights.load(model.source, [part], advice="")
    arrays = ((name, weights.buffer(name).numpy()) for name in manifest(part.plans))
    write_gguf(target, model.text.config.get("model_type", str), model.text.architecture, arrays)
    if workload.options.quant != "none":
        quantise(target, GGUF_TYPES[workload.options.quant])


def quantise(file: Path, gguf_type: str) -> None:
    """Replace the file with its quantised form."""
    plain = file.replace(file.with_suffix(".f16"))
    settings = llama.llama_model_quantize_default_params()
    settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{gguf_type}")
    if llama.llama_model_quantize(bytes(plain), bytes(file), ctypes.byref(settings)):
        raise RunError(f"llama.cpp could not quantise to {gguf_type}.")
    plain.unlink()
