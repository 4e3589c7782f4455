"""Repeating a text run in transformers. It is fed jz's tokens, so the two stay comparable after they part."""

import inspect
from collections.abc import Iterator, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any

import torch
import transformers

from jiuzhang_cli.errors import ModelError
from jiuzhang_cli.families.registry import MODEL_TYPES, resolve
from jiuzhang_cli.inspection.divergence.recording import replaying
from jiuzhang_cli.inspection.divergence.replays import EncoderReplay, Files, Logs, TextReplay


def check(model: str, model_type: str) -> None:
    if model_type not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f"{model} has no reference: transformers {transformers.__version__} lacks the architecture {model_type}, "
            "and a checkpoint's own code is never run."
        )


@torch.inference_mode()
def replay(files: Files, work: TextReplay, logs: Logs, threads: int) -> None:
    torch.set_num_threads(threads)
    needs_whole_model = bool(work.pictures) or (not files.weights and _comes_only_with_tower(files))
    kind = transformers.AutoModelForImageTextToText if needs_whole_model else transformers.AutoModelForCausalLM
    model = _loaded(kind, files, scratch=logs.theirs.parent)
    cache_name = _cache_name(model)
    other_inputs = _picture_inputs(model, files, work) if work.pictures else repeat({})
    decoder = DecoderAlone(model) if needs_whole_model else model
    recorded = {"text": decoder, "text_encoder": model.model.visual} if work.pictures else decoder

    def fed(ids: list[int], cache: Any) -> Any:
        output = decoder(torch.tensor([ids]), use_cache=True, **{cache_name: cache}, **next(other_inputs))
        return getattr(output, cache_name)

    _expect_length(model, work.runs[0].known)
    cache = fed(work.cached, None) if work.cached else None
    with replaying(recorded, logs):
        for run in work.runs:
            _expect_length(model, run.known)
            cache = fed(run.ids, cache if run.start else None)


def _expect_length(model: Any, tokens: int) -> None:
    """Have any LongRoPE choose its frequencies for a text of this length, and keep them for each chunk of the text."""
    for module in model.modules():
        if getattr(module, "rope_type", None) == "longrope":
            module.forward(torch.zeros(1), torch.tensor([[tokens - 1]]))
            module.original_inv_freq = module.inv_freq.clone()


@torch.inference_mode()
def replay_encoder(files: Files, work: EncoderReplay, logs: Logs, threads: int) -> None:
    torch.set_num_threads(threads)
    kind = transformers.AutoModelForSequenceClassification if work.ranks else transformers.AutoModel
    model = _loaded(kind, files, scratch=logs.theirs.parent)
    has_types = getattr(model.config, "type_vocab_size", 1) > 1
    with replaying(model, logs):
        for text in work.texts:
            types = (torch.arange(len(text.ids))[None] >= text.first_type).long()
            model(torch.tensor([text.ids]), **{"token_type_ids": types} if has_types else {})


def _loaded(kind: Any, files: Files, scratch: Path) -> Any:
    """Load a model with the library's plain attention, since a config can name a kernel on the hub."""
    file = _one_file(files.weights, scratch) if files.weights else None
    config = None if file else transformers.AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
    if quantisation := getattr(config, "quantization_config", None):
        quantisation["dequantize"] = True
    return kind.from_pretrained(
        file.parent if file else files.folder,
        config=config if quantisation else None,
        gguf_file=file and file.name,
        variant=files.variant,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        trust_remote_code=False,
        weights_only=True,
    )


def _one_file(pieces: Sequence[Path], scratch: Path) -> Path:
    """Join a GGUF model's pieces, since transformers reads only one file. The first has the metadata."""
    if len(pieces) == 1:
        return pieces[0]
    import gguf

    joined = scratch / "joined.gguf"
    readers = [gguf.GGUFReader(piece) for piece in pieces]
    fields = dict(readers[0].fields)
    writer = gguf.GGUFWriter(joined, fields.pop("general.architecture").contents())
    for key, field in fields.items():
        if not key.startswith(("GGUF.", "split.", "general.alignment")):
            writer.add_key_value(key, field.contents(), *field.types)
    for reader in readers:
        for tensor in reader.tensors:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return joined


def _picture_inputs(model: Any, files: Files, work: TextReplay) -> Iterator[dict[str, Any]]:
    """Have the model's family make the inputs that go with the ids of each run."""
    runs = [ids for ids in (work.cached, *(run.ids for run in work.runs)) if ids]
    inputs_of = resolve(MODEL_TYPES[model.config.model_type].oracle_pictures)
    yield from inputs_of(model, files.folder, work.pictures, runs)


def _comes_only_with_tower(files: Files) -> bool:
    """Say whether transformers has no class for the checkpoint's decoder by itself."""
    config = transformers.AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
    return type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


class DecoderAlone(torch.nn.Module):
    """A model that has a vision tower. Only its language model is recorded here, with the names of a plan."""

    def __init__(self, whole: Any) -> None:
        super().__init__()
        self.model = whole.model.language_model
        self.lm_head = whole.lm_head
        self.run_whole = whole.__call__

    def forward(self, ids: torch.Tensor, **inputs: Any) -> Any:
        return self.run_whole(ids, **inputs)


def _cache_name(model: Any) -> str:
    """Find the name of the cache's argument. An older transformers would silently ignore the new one."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
