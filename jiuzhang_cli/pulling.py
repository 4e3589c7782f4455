"""Fetching ahead of time every file that a request could need."""

from pathlib import Path

from jiuzhang_cli.checkpoints.gguf.source import GgufSource
from jiuzhang_cli.checkpoints.sources.source import MODULES
from jiuzhang_cli.checkpoints.weight_files import DIFFUSERS_NAME, TEXT
from jiuzhang_cli.images.model import is_controlnet, writes_and_draws
from jiuzhang_cli.model import Model
from jiuzhang_cli.text.beginning import begin_answer
from jiuzhang_cli.text.decoding import Decoding
from jiuzhang_cli.text.request import TextRequest
from jiuzhang_cli.text.sizing import SMALLEST_SIZES


def pull_model(model: Model) -> Path:
    """Fetch every file that a request could need, and give the model's folder.

    The model has a dry session, so its weights are checked and never run. An unsupported model is refused from its
    configs, before its weights are fetched.
    """
    source = model.source
    store = model.session.weights.store
    source.find(MODULES)  # which marks an embedding model that has a text model's config
    if is_controlnet(source):  # whose tensors are checked once it has a base model
        store.fetch(source, [DIFFUSERS_NAME])
        return source.need("config.json").parent
    if source.is_encoder():
        _ = model.encoder.reader
        model.encoder.load()
        return source.need("config.json").parent
    if source.is_text_model():
        begin_answer(model.text, TextRequest(prompt="a", raw=model.text.chat_template is None, temperature=0))
        if model.text.chat_template:
            _ = model.text.chat_template.for_tools  # which may be a file of its own
        if "vision_config" in model.text.config:  # what `image` may need
            for file in ("processor_config.json", "preprocessor_config.json"):
                source.find(file)
        towers = source.tower_files() if isinstance(source, GgufSource) else []
        store.fetch(source, [TEXT, *towers])
        _ = Decoding(model.text, SMALLEST_SIZES).stage
        if writes_and_draws(source):
            model.pictures.fetch()
        return source.need("config.json").parent
    model.pictures.fetch()
    return source.need("model_index.json").parent
