"""Questions about pictures, for Qwen3-VL and Qwen3.5. The chat template gives each picture one placeholder."""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
from PIL import Image

from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.tokenizers.chat import ChatTemplate, load_chat_template
from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.errors import ModelError, UsageError
from jiuzhang_cli.families.qwen.hybrid import Qwen35
from jiuzhang_cli.families.qwen.preprocessor import PLACEHOLDER, TOKEN_SIDE, Preprocessor
from jiuzhang_cli.families.qwen.vision import MERGE, VisionTower
from jiuzhang_cli.families.qwen.vl import Qwen3Vl
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.text import text_architecture
from jiuzhang_cli.models.token_sequence import TokenSequence
from jiuzhang_cli.multimodal.pixels import digest
from jiuzhang_cli.multimodal.prompts import PicturePlans, Pictures, Prompt, Splice, SpliceInputs
from jiuzhang_cli.multimodal.runner import PlanCache, Runner, check_finite
from jiuzhang_cli.text.chats import chat_ids
from jiuzhang_cli.text.messages import Message
from jiuzhang_cli.text.request import TextRequest

NOT_THE_TOWER = ("model.language_model.*", "lm_head.weight", "mtp.*")


class Qwen3VlPrompter:
    def __init__(
        self, source: Source, config: Config, tokenizer: Tokenizer, template: ChatTemplate | None = None
    ) -> None:
        architecture = text_architecture(config)
        assert isinstance(architecture, Qwen3Vl)
        self.source = source
        self.tokenizer = tokenizer
        self.given_template = template
        self.architecture = architecture
        vision, self.stem = source.vision_tower()
        if isinstance(architecture, Qwen35):  # the later towers have no DeepStack, whatever is listed
            vision = Config({**vision.values, "deepstack_visual_indexes": []}, vision.origin)
        self.tower = VisionTower.read(vision)
        if self.tower.output_width != architecture.decoder.width or len(self.tower.deepstack) < architecture.deepstack:
            raise vision.fault("the vision tower's outputs do not fit the language model")
        self.preprocessor = Preprocessor(source, folder="")
        self._plans = PlanCache()

    def prompt(self, request: TextRequest, seed: int) -> Prompt:
        ids = self._templated(request)
        placeholder = self.tokenizer.token_id(PLACEHOLDER)
        places = [index for index, token in enumerate(ids) if token == placeholder]
        if len(places) != len(request.pictures) or places[-1] == len(ids) - 1:
            raise ModelError(f"The chat template of {self.source.name} does not give each `image` a {PLACEHOLDER}.")
        pictures = [self.preprocessor.fitted(picture) for picture in request.pictures]
        grids = tuple((picture.height // TOKEN_SIDE, picture.width // TOKEN_SIDE) for picture in pictures)
        sequence = TokenSequence.around(places, len(ids), grids)
        positions = sequence.positions(centred=False)[0]
        splices = []
        for picture, (start, end, *_) in zip(pictures, sequence.images, strict=True):
            ids[start : start + 1] = [ids[start]] * (end - start)
            splices.append(Splice(start, positions[start:end], int(positions[start:end].max()) + 1, digest(picture)))
        lengths = [len(splice.positions) for splice in splices]
        tower_plans = [self._plans.get(self.tower.plan, MERGE**2 * length) for length in lengths]
        plans = PicturePlans(grids, frozenset(lengths), [Part(self.stem, tower_plans, NOT_THE_TOWER)])
        encode = partial(self._encoded, pictures, tower_plans)
        return Prompt(ids, Pictures(splices, plans, encode, request.pictures))

    @cached_property
    def _template(self) -> ChatTemplate:
        template = self.given_template or load_chat_template(self.source)
        if template is None:
            raise UsageError(f"`image` cannot take effect: {self.source.name} has no chat template.")
        return template

    def _templated(self, request: TextRequest) -> list[int]:
        chat = _with_pictures(request.chat, len(request.pictures))
        context = self.architecture.context
        return chat_ids(self._template, self.tokenizer, request, chat, context)

    def _encoded(self, pictures: Sequence[Image.Image], plans: Sequence[Plan], runner: Runner) -> list[SpliceInputs]:
        with runner.phase("vision"):
            return [self._features(picture, plan, runner) for picture, plan in zip(pictures, plans, strict=True)]

    def _features(self, picture: Image.Image, plan: Plan, runner: Runner) -> SpliceInputs:
        levels = runner.results(plan, **self.preprocessor.tower_inputs(picture, self.tower.table_side))
        final = levels["level.0"]
        check_finite(final, "vision")
        early = {f"deepstack.{layer}": levels[f"level.{layer + 1}"] for layer in range(self.architecture.deepstack)}
        return {"spliced": final, "is_text": np.zeros((*final.shape[:2], 1), np.float32), **early}


def _with_pictures(chat: Sequence[Message], count: int) -> list[Message]:
    """Place pictures that have no places of their own, before the text of the user's last turn."""
    if any(isinstance(message["content"], list) for message in chat):
        return list(chat)
    turns = [index for index, message in enumerate(chat) if message["role"] == "user"]
    if not turns:
        raise UsageError("`image` cannot take effect: the chat has no user's turn to put it in.")
    messages = list(chat)
    last = messages[turns[-1]]
    parts = [*[{"type": "image"}] * count, {"type": "text", "text": last["content"]}]
    messages[turns[-1]] = last | {"content": parts}
    return messages
