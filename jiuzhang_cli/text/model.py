"""A checkpoint's text side: its tokenizer, its settings and its plans."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING

from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.checkpoints.sources.source import Source
from jiuzhang_cli.checkpoints.tokenizers.chat import ChatTemplate, load_chat_template
from jiuzhang_cli.checkpoints.tokenizers.loader import has_tokenizer, load_tokenizer
from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer
from jiuzhang_cli.checkpoints.weight_files import TEXT, is_at_hand
from jiuzhang_cli.engine.caches import Caches
from jiuzhang_cli.engine.paging import touch_ahead
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.engine.scheduler import Stage
from jiuzhang_cli.engine.states import STATE_KINDS
from jiuzhang_cli.errors import ModelError, UsageError, ignore_note
from jiuzhang_cli.models.registry import text_architecture
from jiuzhang_cli.models.text import Sizes, TextArchitecture
from jiuzhang_cli.multimodal.prompts import Pictures, Prompt, SpliceInputs
from jiuzhang_cli.runtime.budget import Placement
from jiuzhang_cli.runtime.loading import unchanged
from jiuzhang_cli.runtime.session import Session
from jiuzhang_cli.text.capacity import Capacity, PlanSizes, plan_sizes
from jiuzhang_cli.text.decoding import Decoding
from jiuzhang_cli.text.generation_config import GenerationConfig
from jiuzhang_cli.text.prompters.registry import Prompter, prompter_class
from jiuzhang_cli.text.request import TextRequest

if TYPE_CHECKING:
    from jiuzhang_cli.text.schemas.guard import SchemaCompiler

MEMORY_ADVICE = "Lower `max_tokens`, shorten the prompt, or try a smaller model."


class TextModel:
    def __init__(self, source: Source, session: Session) -> None:
        if not source.find("config.json") and source.find("model_index.json"):
            raise ModelError(f"{source.name} is an image model. Use it with `jz gen-image`, or `draw` in Python.")
        self.source = source
        self.session = session
        self.config = source.config("config.json")
        self.architecture = text_architecture(self.config)
        if stated := source.stated_specs():
            if session.options.random_weights:
                raise UsageError(f"`random_weights` goes with a config, and {source.name} is a file of weights.")
            self.architecture = self.architecture.for_tensors(stated)
        self.generation_config = GenerationConfig.read(source, self.config)
        self._prompter: Prompter | None = None
        # Plans are mostly loaded just after they have been sized, so the last ones are kept.
        self._last_planned: tuple[TextArchitecture, Capacity] | None = None
        self._last_plans: list[Plan] = []

    @cached_property
    def has_tokenizer(self) -> bool:
        return has_tokenizer(self.source)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.source)

    @cached_property
    def chat_template(self) -> ChatTemplate | None:
        return load_chat_template(self.source)

    def prompter(self, request: TextRequest) -> Prompter | None:
        """What lays out the chat, for a model that has its own way."""
        kind = prompter_class(self.config, bool(request.image))
        if kind is None or request.raw:
            return None
        self._prompter = self._prompter or kind(self.source, self.config, self.tokenizer)
        return self._prompter

    @cached_property
    def eos_ids(self) -> set[int]:
        """The config, the generation config and the tokenizer can each name their own."""
        ids = {*self.config.items("eos_token_id", int, ()), *self.generation_config.eos_ids}
        ids.update(self.config.section("text_config").items("eos_token_id", int, ()))
        if self.has_tokenizer and "eos_token" in self.tokenizer.special_tokens:
            token = self.tokenizer.token_id(self.tokenizer.special_tokens["eos_token"])
            ids |= set() if token is None else {token}
        return ids

    @cached_property
    def schema_compiler(self) -> "SchemaCompiler":
        from jiuzhang_cli.text.schemas.guard import SchemaCompiler

        note = ignore_note if self.session.dry else self.session.note  # a batch tries its rows on a dry model first
        return SchemaCompiler(self.tokenizer, self.architecture.vocabulary, self.eos_ids, note)

    @property
    def can_look_ahead(self) -> bool:
        """On a GPU or in 16 bits, the count of rows changes a result by enough to change tokens."""
        return self.session.device.is_host and not self.session.options.is_16_bit

    @cached_property
    def can_rewind(self) -> bool:
        """Whether its caches will be able to go back to an earlier token."""
        caches = self.architecture.plan(Sizes(tokens=1, positions=1)).having("cache")
        return all(STATE_KINDS[pond.state_kind].can_rewind for pond in caches)

    def prompt(self, request: TextRequest, seed: int = 0) -> Prompt:
        """The `seed` is for a model that draws random numbers as it encodes a picture."""
        if request.ids is not None:
            return Prompt(list(request.ids))
        if request.prompt is None and request.messages is None:
            raise UsageError("The prompt is empty.")
        if prompter := self.prompter(request):
            return prompter.prompt(request.with_pictures_read(self.session.options.max_memory), seed)
        if request.image:
            raise UsageError(f"{self.source.name} does not take `image`: it reads only text.")
        return Prompt(self._text_ids(request))

    def prompt_ids(self, request: TextRequest) -> list[int]:
        return self.prompt(request).ids

    def _text_ids(self, request: TextRequest) -> list[int]:
        context = self.architecture.context
        tokenizer = self.tokenizer
        if request.raw:
            return tokenizer.encode(request.prompt or "", most_tokens=context)
        if self.chat_template is None:
            raise UsageError(f"{self.source.name} has no chat template. Use `raw` to continue plain text.")
        if len(request.chat) >= context:  # each takes a token at least, and the template would be slow to show it
            raise UsageError(f"There are {len(request.chat):,} messages, and the model's context is {context} tokens.")
        variables = request.template_arg or {}
        return self.chat_template.encode(tokenizer, request.chat, variables, request.tools or None, context)

    def fit(self, capacity: Capacity) -> Placement | None:
        """The fastest way to hold plans of this capacity, or None if no way fits."""
        return self.session.weights.fit(self.source, self._parts(self.architecture, capacity))

    def load(self, capacity: Capacity, advice: str = MEMORY_ADVICE) -> Decoding:
        """Plans of this capacity, with their weights and empty caches. `advice` says what to do if they do not fit."""
        parts = self._parts(self._stored_architecture(capacity, advice), capacity)
        weights = self.session.weights.load(self.source, parts, advice)[-1]
        scheduler = self.session.scheduler
        caches = Caches(is_sparse=capacity.any_prompt or capacity.has_long_answer)
        sizes = self._plan_sizes(capacity)
        plans = dict(zip(sizes.every, parts[-1].plans, strict=True))

        def load_stage(size: Sizes) -> Stage:
            return scheduler.load(plans[size], weights, caches)

        def on_first_use(size: Sizes | None) -> Callable[[], Stage] | None:
            return None if size is None else cache(partial(load_stage, size))

        stages = [load_stage(size) for size in sizes.main]
        # A trace takes what memory rises by while kernels are linked for their code, so nothing may run beside that.
        if self.session.device.threads > 1 and scheduler.observer is None:
            touch_ahead(stages[0].plan, stages[0].storage)
        return Decoding(
            scheduler,
            stages=stages,
            draft_stage=None if self.session.dry else on_first_use(sizes.draft),
            spliced_stages={size.tokens: load_stage(size) for size in sizes.spliced},
            score_stage=on_first_use(sizes.score),
        )

    def encoded(self, pictures: Pictures, capacity: Capacity) -> Sequence[SpliceInputs]:
        """Runs the pictures' encoders, within a budget that also counts the decoder's plans of this capacity."""
        from jiuzhang_cli.multimodal.runner import Runner

        runner = Runner(self.source, self.session)
        parts = self._parts(self._stored_architecture(capacity), capacity._replace(pictures=pictures.plans))
        runner.arrange(parts, unchanged, MEMORY_ADVICE, may_keep=False)
        return pictures.encode(runner)

    def _stored_architecture(self, capacity: Capacity, advice: str = MEMORY_ADVICE) -> TextArchitecture:
        """The files have the last word on whether the output matrix is tied to the embedding."""
        is_local = is_at_hand(self.source, TEXT)
        if self.session.options.random_weights or (self.session.dry and not is_local):
            return self.architecture
        if not is_local:
            self.session.weights.check(self.source, self._parts(self.architecture, capacity), advice)
        return self.architecture.for_tensors(self.session.weights.store.stored_names(self.source, TEXT))

    def _parts(self, architecture: TextArchitecture, capacity: Capacity) -> list[Part]:
        """Those of any pictures' encoders, and last the decoder's."""
        storage = architecture.storage
        if self._last_planned != (architecture, capacity):
            self._last_plans = [architecture.plan(size) for size in self._plan_sizes(capacity).every]
            self._last_planned = (architecture, capacity)
        encoders = capacity.pictures.parts if capacity.pictures else ()
        return [*encoders, Part(TEXT, self._last_plans, storage.unread, storage.plan_name, storage.transposed)]

    def _plan_sizes(self, capacity: Capacity) -> PlanSizes:
        return plan_sizes(capacity, self.session.backend.kernel_change_tokens)
