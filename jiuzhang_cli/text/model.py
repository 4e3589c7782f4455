"""A checkpoint's text side: its tokenizer, its settings and its plans."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

from jiuzhang_cli.checkpoints.parts import Part
from jiuzhang_cli.checkpoints.quantised import packed_specs
from jiuzhang_cli.checkpoints.sources.locate import locate
from jiuzhang_cli.checkpoints.sources.source import DRAFTS, Alias, Source
from jiuzhang_cli.checkpoints.tokenizers.chat import ChatTemplate, load_chat_template, read_chat_template
from jiuzhang_cli.checkpoints.tokenizers.loader import has_tokenizer, load_tokenizer
from jiuzhang_cli.checkpoints.tokenizers.tokenizer import Tokenizer
from jiuzhang_cli.checkpoints.weight_files import TEXT, is_at_hand
from jiuzhang_cli.engine.plan import Plan
from jiuzhang_cli.errors import ModelError, PastContext, UsageError, ignore_note
from jiuzhang_cli.families.registry import ASSISTANTS, TEXT_ARCHITECTURES, model_type
from jiuzhang_cli.models.config import Config
from jiuzhang_cli.models.heads import Assistant, TakesHead
from jiuzhang_cli.models.storage import with_scales
from jiuzhang_cli.models.text import Sizes, TextArchitecture, read_architecture, text_architecture
from jiuzhang_cli.multimodal.prompts import PicturePlans, Prompt
from jiuzhang_cli.runtime.budget import Headroom, Placement
from jiuzhang_cli.runtime.session import Session
from jiuzhang_cli.text.chats import Prompter, chat_ids, prompter_class
from jiuzhang_cli.text.generation_config import GenerationConfig
from jiuzhang_cli.text.request import TextRequest

if TYPE_CHECKING:
    from jiuzhang_cli.checkpoints.lora.steps import TextLoras
    from jiuzhang_cli.text.schemas.guard import SchemaCompiler

MEMORY_ADVICE = "Lower `max_tokens`, shorten the prompt, or try a smaller model."
# Two vocabularies are compared at this many ids. Any other difference costs only guesses.
COMPARED_IDS = 256


class AssistantModel(NamedTuple):
    """A draft that is a head for the main model, and writes no text by itself."""

    source: Source
    session: Session
    architecture: Assistant


class TextModel:
    def __init__(self, source: Source, session: Session) -> None:
        if not source.find("config.json") and source.find("model_index.json"):
            raise ModelError(f"{source.name} is an image model. Use it with `jz gen-image`, or `draw` in Python.")
        self.source = source
        self.session = session
        self.config = source.config("config.json")
        if source.is_encoder() and not _is_language_model(self.config):
            raise ModelError(f"{source.name} writes no text. Use it with `jz embed` or `jz rank`.")
        self.architecture = text_architecture(self.config)
        if stated := source.stated_specs():
            if session.options.random_weights:
                raise UsageError(f"`random_weights` goes with a config, and {source.name} is a file of weights.")
            self.architecture = self.architecture.for_tensors(stated)
        self.generation_config = GenerationConfig.read(source, self.config)
        if session.options.chat_template:  # read now, so that it is the file that the model was loaded with
            self.chat_template = read_chat_template(session.options.chat_template)
        self._prompter: Prompter | None = None
        # Plans are mostly loaded just after they have been sized, so the last ones are kept.
        self._planned: TextArchitecture | None = None
        self._plans: dict[Sizes, Plan] = {}

    @cached_property
    def has_tokenizer(self) -> bool:
        return has_tokenizer(self.source)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.source)

    @cached_property
    def chat_template(self) -> ChatTemplate | None:
        return load_chat_template(self.source)

    @cached_property
    def loras(self) -> "TextLoras | None":
        if not self.session.options.lora:
            return None
        from jiuzhang_cli.checkpoints.lora.steps import TextLoras

        return TextLoras(self.session.options.lora, self.config, self.architecture, self.session.weights.store)

    def prompter(self, request: TextRequest) -> Prompter | None:
        """Return what lays out the request's chat, if the model needs more than its template for that."""
        kind = prompter_class(self.config, bool(request.image))
        if kind is None or request.raw:
            return None
        self._prompter = self._prompter or kind(self.source, self.config, self.tokenizer, self.chat_template)
        return self._prompter

    @cached_property
    def eos_ids(self) -> set[int]:
        """Collect the tokens that end an answer. The configs, the tokenizer and the family each name their own."""
        ids = {*self.config.items("eos_token_id", int, ()), *self.generation_config.eos_ids}
        ids.update(self.config.section("text_config").items("eos_token_id", int, ()))
        if self.has_tokenizer:
            stops = model_type(self.config.get("model_type", str)).stop_tokens
            spellings = filter(None, [self.tokenizer.special_tokens.get("eos_token"), *stops])
            ids.update(token for token in map(self.tokenizer.token_id, spellings) if token is not None)
        return ids

    @cached_property
    def schema_compiler(self) -> "SchemaCompiler":
        from jiuzhang_cli.text.schemas.guard import SchemaCompiler

        note = ignore_note if self.session.dry else self.session.note  # a batch tries its rows on a dry model first
        return SchemaCompiler(self.tokenizer, self.architecture.vocabulary, self.eos_ids, note)

    @property
    def can_look_ahead(self) -> bool:
        """Say whether guesses are safe. On a GPU or in 16 bits, the count of rows in a pass can change a token."""
        return self.session.device.is_host and not self.session.options.is_16_bit

    @cached_property
    def draft(self) -> "TextModel | AssistantModel | None":
        return _open_draft(self)

    @property
    def has_head(self) -> bool:
        """Say whether its drafts would come from a head: an assistant, or one that its config says it ships."""
        if self.session.options.draft != "auto":
            return isinstance(self.draft, AssistantModel)
        ships_head = isinstance(self.architecture, TakesHead) and self.architecture.ships_head
        return ships_head and self.can_look_ahead

    def prompt(self, request: TextRequest, seed: int = 0) -> Prompt:
        """Turn a request into ids and pictures. The `seed` is for a model that encodes pictures at random."""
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
            raise UsageError(f"{self.source.name} has no chat template. Give one with `chat_template`, or use `raw`.")
        if len(request.chat) >= context:  # each takes a token at least, and the template would be slow to show it
            raise PastContext(f"There are {len(request.chat):,} messages, and the model's context is {context} tokens.")
        return chat_ids(self.chat_template, tokenizer, request, request.chat, context)

    def fit(self, sizes: Sizes) -> Placement | None:
        """Find the fastest way to hold a plan of these sizes, going by the config, or give None if no way fits."""
        return self.session.weights.fit(self.source, self._parts(self.architecture, sizes))

    def stays_resident(self, sizes: Sizes) -> bool:
        placement = self.fit(sizes)
        return placement is not None and placement.residency.way == "resident"

    def headroom(self, sizes: Sizes) -> Headroom:
        return self.session.weights.headroom(self.source, self._parts(self.architecture, sizes)[-1])

    def parts(self, sizes: Sizes, pictures: PicturePlans | None, advice: str) -> list[Part]:
        """List the parts of any pictures' encoders, and last the decoder's, with a plan for each length of picture.

        This may download the weights, since the files have the last word on whether the head is tied to the embedding.
        `advice` says what to do if the parts do not fit.
        """
        is_local = is_at_hand(self.source, TEXT)
        architecture = self.architecture
        if not (self.session.options.random_weights or (self.session.dry and not is_local)):
            if not is_local:
                self.session.weights.check(self.source, self._parts(architecture, sizes, pictures), advice)
            architecture = architecture.for_tensors(self.session.weights.store.stored_names(self.source, TEXT))
        return self._parts(architecture, sizes, pictures)

    def _parts(self, architecture: TextArchitecture, sizes: Sizes, pictures: PicturePlans | None = None) -> list[Part]:
        lengths = sorted(pictures.splice_lengths) if pictures else []
        spliced = [sizes._replace(tokens=length, is_spliced=True) for length in lengths]
        earlier = self._plans if architecture == self._planned else {}
        self._plans = {size: earlier.get(size) or architecture.plan(size) for size in [sizes, *spliced]}
        self._planned = architecture
        storage = architecture.storage
        for_head = architecture.head_plans(sizes) if sizes.has_head and isinstance(architecture, TakesHead) else []
        decoder = Part(TEXT, [*self._plans.values(), *for_head], storage.unread, storage.plan_name, storage.transposed)
        decoder = replace(decoder, packed=storage.packed, arrange=storage.arrange)
        parts = [*(pictures.parts if pictures else ()), decoder]
        if self.loras:
            parts = self.loras.applied(parts)
        if storage.scaled:
            parts[-1] = replace(parts[-1], plans=[with_scales(plan, storage.scaled) for plan in parts[-1].plans])
        return parts


def _is_language_model(config: Config) -> bool:
    """Say whether a checkpoint is saved as a whole language model, as some embedding models are. Those can do both."""
    has_head = any(name.endswith("ForCausalLM") for name in config.items("architectures", str, ()))
    return has_head and config.get("model_type", str) in TEXT_ARCHITECTURES


def _open_draft(model: TextModel) -> TextModel | AssistantModel | None:
    """Open the model that the `draft` option names, or that comes with the main one. No weight is read yet."""
    options = model.session.options
    if options.draft == "none":
        return None
    if options.draft != "auto":
        if not model.can_look_ahead:
            raise UsageError("`draft` cannot take effect on a GPU or in 16 bits, where it could change the answer.")
        draft = _opened(model, options.draft)
        if isinstance(draft, TextModel):
            _check_vocabulary(model, draft)
        return draft
    if model.source.name not in DRAFTS or not model.can_look_ahead or options.random_weights:
        return None
    try:
        return _opened(model, Alias(DRAFTS[model.source.name]))
    except ModelError as error:
        model.session.note(f"Going on without a draft model. {error}")
        return None


def _opened(model: TextModel, name: str) -> TextModel | AssistantModel:
    """Open a draft model in 8 bits where it can be packed, since its rounding cannot reach the answer."""
    source = locate(name, None, None, model.session.note)
    if source.is_text_model() and source.config("config.json").get("model_type", str) in ASSISTANTS:
        return _assistant(model, source)
    plan = TextModel(source, model.session).architecture.plan(Sizes(1, 1))
    is_quantised = any(spec.is_packed for spec in source.stated_specs().values())
    quant: Literal["q8", "none"] = "q8" if packed_specs([plan], "q8") and not is_quantised else "none"
    options = replace(model.session.options, revision=None, variant=None, lora=(), quant=quant, draft="none")
    return TextModel(source, model.session.for_another_model(options))


def _assistant(model: TextModel, source: Source) -> AssistantModel:
    """Open an assistant as it is stored. A guess reads so little of it that packing would not repay its time."""
    architecture: Assistant = read_architecture(source.config("config.json"), ASSISTANTS)
    if misfit := architecture.misfit(model.architecture):
        raise UsageError(f"`draft` {source.name} is an assistant for another model than {model.source.name}: {misfit}.")
    options = replace(model.session.options, revision=None, variant=None, lora=(), quant="none", draft="none")
    return AssistantModel(source, model.session.for_another_model(options), architecture)


def _check_vocabulary(model: TextModel, draft: TextModel) -> None:
    """Refuse another vocabulary. One that is only padded to another size is the same."""
    sizes = model.architecture.vocabulary, draft.architecture.vocabulary
    if model.has_tokenizer and draft.has_tokenizer:
        ids = [*range(0, min(sizes), max(min(sizes) // COMPARED_IDS, 1))]
        ours, theirs = (each.tokenizer.decode(ids, skip_special_tokens=True) for each in (model, draft))
        is_same = ours == theirs and max(sizes) < 1.05 * min(sizes)
    else:
        is_same = sizes[0] == sizes[1]
    if not is_same:
        raise UsageError(f"`draft` {draft.source.name} has another vocabulary than {model.source.name}.")
