import json
from pathlib import Path
from time import perf_counter
from typing import Any

import diffusers
import torch
import transformers

from jiuzhang_cli.inspection.workload import IMAGE_PROMPT, Figures, Workload, milliseconds
from jiuzhang_cli.pipelines.image_loader import load_picture


class StillsProcessor(transformers.Qwen3VLProcessor):  # type: ignore[misc]
    """The stock processor without its video half, which would need torchvision."""

    def check_argument_for_proper_class(self, argument_name: str, argument: Any) -> None:
        pass


def qwen_image_pipeline(folder: Path) -> Any:
    processor = StillsProcessor(
        image_processor=transformers.Qwen2VLImageProcessorPil.from_pretrained(folder / "processor"),
        tokenizer=transformers.AutoTokenizer.from_pretrained(folder / "processor", trust_remote_code=False),
        chat_template=(folder / "processor/chat_template.jinja").read_text(encoding="utf-8"),
    )
    encoder = transformers.Qwen3VLForConditionalGeneration.from_pretrained(folder / "text_encoder", dtype=torch.float32)
    pipeline = diffusers.QwenImage21Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler.from_pretrained(folder / "scheduler"),
        vae=diffusers.AutoencoderKLQwenImage21.from_pretrained(folder / "vae").float(),
        transformer=diffusers.QwenImage21Transformer2DModel.from_pretrained(folder / "transformer").float(),
        text_encoder=encoder,
        processor=processor,
        sample_sigmas=json.loads((folder / "model_index.json").read_bytes()).get("sample_sigmas"),
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


class Contender:
    def __init__(self, workload: Workload) -> None:
        torch.set_num_threads(workload.threads)
        self.workload, self.pipeline = workload, qwen_image_pipeline(Path(workload.folder))
        if workload.steps:
            self.pipeline.register_to_config(sample_sigmas=None)
        self.references = [load_picture(Path(file)) for file in workload.images]
        self.marks: list[float] = []
        self.pipeline.transformer.register_forward_pre_hook(lambda *_: self.marks.append(perf_counter()))
        self.pipeline.transformer.register_forward_hook(lambda *_: self.marks.append(perf_counter()))

    def paint(self) -> Any:
        assert self.workload.size
        settings: dict[str, Any] = dict(zip(("width", "height"), self.workload.size, strict=True))
        settings |= {"num_inference_steps": self.workload.steps} if self.workload.steps else {}
        settings |= {"image": self.references or None, "output_resolution": self.workload.image_size or 1024}
        return self.pipeline(IMAGE_PROMPT, generator=torch.Generator().manual_seed(0), **settings).images[0]

    def measure(self) -> Figures:
        self.marks.clear()
        picture = milliseconds(self.paint)
        return {"picture": [picture], "prefix and denoise": [1000 * (self.marks[-1] - self.marks[0])]}

    def whole_command(self) -> None:
        self.paint().save(Path(self.workload.scratch, "diffusers.png"))
