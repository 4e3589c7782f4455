"""ONNX Runtime, on a model's published ONNX files. Tokenising and pooling follow the model's own recipe."""

import numpy as np
import onnxruntime
import tokenizers

from jiuzhang_cli.checkpoints.sources.locate import locate
from jiuzhang_cli.checkpoints.sources.source import ALIASES
from jiuzhang_cli.errors import Note, UsageError
from jiuzhang_cli.families.registry import PUBLISHED
from jiuzhang_cli.inspection.benchmarks.contenders.embedding import BatchingContender
from jiuzhang_cli.inspection.benchmarks.workload import Workload
from jiuzhang_cli.model import Model

# Where a model's ONNX files are published, if that is another repository.
EXPORTS = {model.source: model.onnx for model in PUBLISHED.values()}


class OnnxRuntime(BatchingContender):
    file = "onnx/model.onnx"

    def __init__(self, workload: Workload, note: Note) -> None:
        super().__init__(workload, note)
        encoder = Model(workload.model, workload.options, dry=True).encoder
        self.recipe = encoder.recipe
        self.tokenizer = tokenizers.Tokenizer.from_str(encoder.tokenizer.to_json())
        self.tokenizer.enable_truncation(self.recipe.limit)

        export = EXPORTS.get(ALIASES.get(workload.model, workload.model))
        source = locate(export, None, None, note) if export else encoder.source
        if not source.has(self.file):
            raise UsageError(f"`against=onnxruntime` needs {self.file}, and {source.name} has none.")
        source.fetch([self.file])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = workload.threads
        self.session = onnxruntime.InferenceSession(source.need(self.file), options, ["CPUExecutionProvider"])
        self.input_names = [port.name for port in self.session.get_inputs()]

    def embed(self, texts: list[str]) -> np.ndarray:
        prompted = [self.recipe.default_prompt + text for text in texts]
        ids = [encoding.ids for encoding in self.tokenizer.encode_batch_fast(prompted)]
        order = sorted(range(len(ids)), key=lambda index: len(ids[index]))
        vectors = {}
        for start in range(0, len(order), self.batch_size):
            batch = order[start : start + self.batch_size]
            for index, states in zip(batch, self._states([ids[index] for index in batch]), strict=True):
                vectors[index] = self.recipe.pooled(states[: len(ids[index])], prompt_tokens=0)
        return np.stack([vectors[index] for index in range(len(ids))])[:, : self.recipe.dimensions]

    def _states(self, texts: list[list[int]]) -> np.ndarray:
        """Run some texts, of which the last is the longest."""
        ids, mask, types = np.zeros((3, len(texts), len(texts[-1])), np.int64)
        for row, text in enumerate(texts):
            ids[row, : len(text)] = text
            mask[row, : len(text)] = 1
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
        states: np.ndarray = self.session.run(None, {name: inputs[name] for name in self.input_names})[0]
        return states


class QuantisedOnnxRuntime(OnnxRuntime):
    file = "onnx/model_quantized.onnx"
