"""A loaded model: what `jiuzhang_cli.load` returns, and what every command works through."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from threading import RLock
from typing import TYPE_CHECKING, Any, TypeVar, cast

from jiuzhang_cli.checkpoints.sources.locate import locate
from jiuzhang_cli.checkpoints.sources.source import ALIASES, Source
from jiuzhang_cli.declared import Declared
from jiuzhang_cli.engine.device import Device
from jiuzhang_cli.errors import Note, UsageError, ignore_note
from jiuzhang_cli.runtime.devices import with_device_for
from jiuzhang_cli.runtime.options import Options
from jiuzhang_cli.runtime.session import Observer, Session
from jiuzhang_cli.text.beginning import begin_answer
from jiuzhang_cli.text.engine import TextEngine, Ticket
from jiuzhang_cli.text.events import Event, Failed, TextResult, shown_text
from jiuzhang_cli.text.model import TextModel
from jiuzhang_cli.text.request import TextRequest
from jiuzhang_cli.text.sizing import shared_sizes
from jiuzhang_cli.text_input import checked_text

if TYPE_CHECKING:
    import numpy as np

    from jiuzhang_cli.embeddings.model import EmbeddingModel
    from jiuzhang_cli.embeddings.request import Ranked
    from jiuzhang_cli.images.model import ImageModel
    from jiuzhang_cli.images.request import ImageRequest
    from jiuzhang_cli.images.result import DenoisingStep, ImageResult
    from jiuzhang_cli.text.lens import LensResult
    from jiuzhang_cli.text.patching import PatchResult
    from jiuzhang_cli.text.scoring import ScoreResult

Request = TypeVar("Request", bound=Declared)
Item = TypeVar("Item")

# How many answers a model writes at once.
ANSWERS_AT_ONCE = 4


def load(model: str | Path, options: Options | None = None, /, **keywords: Any) -> "Model":
    """Open an alias, a folder, a checkpoint file or a hub id. The keywords are the fields of `Options`.

    This checks the configs, and takes hold of the files on this machine. The first request that needs the weights
    downloads or reads them.
    """
    if not (isinstance(model, str | os.PathLike) and isinstance(options, Options | None)):
        raise UsageError("`load` takes a model's name or path, and then keywords or an `Options`.")
    name = os.fspath(model)
    if isinstance(model, os.PathLike) and name in ALIASES and Path(name).exists():
        name = f"./{name}"  # which is what pathlib makes of that spelling
    loaded = Model(name, _with_keywords(Options, options, keywords))
    loaded.check()
    return loaded


class Model:
    """A loaded model, which keeps its weights, plans and cached prompts between calls.

    Several threads may call it at once.
    """

    def __init__(
        self,
        name: str,
        options: Options,
        note: Note = ignore_note,
        observer: Observer | None = None,
        dry: bool = False,
        processes: int = 1,
        device: Device | None = None,
        source: Source | None = None,
        beside: "Model | None" = None,
    ) -> None:
        """Find the model, unless its `source` is given. The other arguments after `options` are a `Session`'s."""
        self.name = name
        self.options = options
        self.source = source or locate(name, options.revision, options.variant, note, options.config)
        settled = with_device_for(self.source, options)
        self.session: Session = Session(
            settled, note, observer, dry, processes, device, beside.session if beside else None
        )
        self._lock = RLock()

    @cached_property
    def text(self) -> TextModel:
        """Open the side that writes text, or raise if there is none. A checkpoint may have `pictures` too."""
        return TextModel(self.source, self.session)

    @cached_property
    def pictures(self) -> "ImageModel":
        """Open the side that draws pictures, or raise if there is none."""
        from jiuzhang_cli.images.model import ImageModel
        from jiuzhang_cli.text.scripted import write

        if self.options.chat_template:
            raise UsageError("`chat_template` cannot take effect on a picture.")
        if self.options.lora:
            raise UsageError("A model's own `lora` is for text. For a picture, give it to `draw`.")
        pictures = ImageModel(self.source, self.session, self.name, lambda *arguments: write(self.text, *arguments))
        if self.source.is_text_model():
            _ = self.text  # it may reason, so a fault in that side's configs is found before any download
        return pictures

    @cached_property
    def encoder(self) -> "EmbeddingModel":
        """Open the checkpoint as an embedding model or a ranker, or raise if it is neither."""
        from jiuzhang_cli.embeddings.model import EmbeddingModel

        return EmbeddingModel(self.source, self.session)

    def check(self) -> None:
        """Raise if the checkpoint's configs are damaged or unsupported."""
        if self.source.is_encoder():
            _ = self.encoder
            return
        _ = self.text.loras if self.source.is_text_model() else self.pictures
        if self.source.is_text_model() and self.options.draft != "auto":
            _ = self.text.draft

    def check_unchanged(self) -> None:
        """Raise ModelError if a weight file has been written to, after which no request can be served.

        This reads no weights and takes no lock, so any thread may ask at any time.
        """
        self.source.check_unchanged()
        self.session.weights.store.check_unchanged()
        if "text" in vars(self) and (draft := vars(self.text).get("draft")):  # only one that is already open
            draft.source.check_unchanged()
            draft.session.weights.store.check_unchanged()

    @contextmanager
    def unchanged_weights(self) -> Iterator[None]:
        """Check the weight files before the block and after it.

        Reading a file that has been cut short would kill the process. A write during the block outranks any failure
        that it caused.
        """
        self.check_unchanged()
        try:
            yield
        finally:
            self.check_unchanged()

    def generate(self, prompt: str | TextRequest | None = None, /, **keywords: Any) -> TextResult:
        """Write a whole answer. The keywords are the fields of `TextRequest`."""
        ticket = self._submit(prompt, keywords)
        for _ in self._events(ticket):
            pass
        return ticket.result()

    def stream(self, prompt: str | TextRequest | None = None, /, **keywords: Any) -> Iterator[str]:
        """Yield the answer's text, piece by piece as it is written. Leaving the loop early cancels the rest."""
        return _started(_shown(self.events(prompt, **keywords)))

    def events(self, prompt: str | TextRequest | None = None, /, **keywords: Any) -> Iterator[Event]:
        """Stream the answer as events, which keep its text, reasoning and tool calls apart. The last is `Finished`."""
        return _started(self._events(self._submit(prompt, keywords)))

    def tokenize(self, text: str) -> list[int]:
        """Give the text's token ids, with nothing added."""
        if not isinstance(text, str):
            raise UsageError(f"Only text can be tokenised, not {type(text).__name__}.")
        return self.text.tokenizer.encode(checked_text(text, "The text"), add_special_tokens=False)

    def score(self, text: str, /, reference: "Model | None" = None, **keywords: Any) -> "ScoreResult":
        """Measure how well the model predicts the text, and how far it is from a `reference`.

        The keywords are the fields of `ScoreOptions`.
        """
        from jiuzhang_cli.text.scoring import ScoreOptions, Scoring

        if not isinstance(text, str) or not isinstance(reference, Model | None):
            raise UsageError("`score` takes text, and a loaded model as its `reference`.")
        options = ScoreOptions.from_keywords(keywords)
        scoring = Scoring(self.text, checked_text(text, "The text"), options, reference.text if reference else None)
        with self._alone_with(reference):
            return scoring.run(self.name)

    def trace(
        self,
        prompt: "str | TextRequest | ImageRequest | None" = None,
        /,
        keep: Any = "layers.*.residual",
        **keywords: Any,
    ) -> "TextResult | ImageResult":
        """Generate or draw, and give the result with `ponds`: an array for each pond that a glob in `keep` matches."""
        from jiuzhang_cli.editing.language import read_places
        from jiuzhang_cli.images.request import ImageRequest

        places = read_places(keep, "keep")
        if isinstance(prompt, ImageRequest) or not self.source.is_text_model():
            request = _request(ImageRequest, cast("str | ImageRequest | None", prompt), keywords)
            if (request.count or 1) > 1:
                raise UsageError("A trace keeps the ponds of one picture. Drop `count`.")
            with self._alone_with(None):
                drawing = self.pictures.prepare(request, keep=places)
                return drawing.result([drawing.picture(drawing.seeds[0])])
        asked = _request(TextRequest, prompt, keywords)
        with self._text_turn():
            answer = begin_answer(self.text, asked, keep=places)
            ticket = self._engine.enqueue(answer)
        for _ in self._events(ticket):
            pass
        return replace(ticket.result(), ponds=answer.edits.ponds() if answer.edits else None)

    def lens(self, prompt: str, /, **keywords: Any) -> "LensResult":
        """Find what each layer would answer after each token. The keywords are the fields of `LensOptions`."""
        from jiuzhang_cli.text.lens import Lens, LensOptions

        lens = Lens(self.text, prompt, LensOptions.from_keywords(keywords))
        with self._alone_with(None):
            return lens.run(self.name)

    def patch(self, prompt: str, /, from_model: "Model | None" = None, **keywords: Any) -> "PatchResult":
        """Patch one place at a time, and measure the answer. The keywords are the fields of `PatchOptions`."""
        from jiuzhang_cli.text.patching import Patching, PatchOptions

        if not isinstance(from_model, Model | None):
            raise UsageError("`from_model` takes a loaded model.")
        options = PatchOptions.from_keywords(keywords)
        patching = Patching(self.text, prompt, options, from_model.text if from_model else None)
        with self._alone_with(from_model):
            return patching.run(self.name, from_model.name if from_model else None)

    def draw(
        self,
        prompt: "str | ImageRequest | None" = None,
        /,
        on_step: "Callable[[DenoisingStep], object] | None" = None,
        **keywords: Any,
    ) -> "ImageResult":
        """Draw pictures. The keywords are the fields of `ImageRequest`, and `on_step` is given each denoising step."""
        from jiuzhang_cli.images.request import ImageRequest

        request = _request(ImageRequest, prompt, keywords)
        if not (on_step is None or callable(on_step)):
            raise UsageError("`on_step` takes a function of one argument, the step.")
        with self._drawing_turn():
            drawing = self.pictures.prepare(request)
            drawing.watcher = on_step
            drawing.turn = self._drawing_turn
            pictures = [drawing.picture(seed) for seed in drawing.seeds]
            return drawing.result(pictures)

    def embed(self, texts: str | Iterable[str], /, **keywords: Any) -> "np.ndarray":
        """Give a float32 matrix with a row for each text. The keywords are the fields of `EmbedOptions`."""
        from jiuzhang_cli.embeddings.request import EmbedOptions, checked_strings

        options = EmbedOptions.from_keywords(keywords)
        texts = checked_strings(texts, "Text")
        with self._turn(), self.unchanged_weights():
            return self.encoder.embed(self.encoder.read_texts(texts, options), options).vectors

    def rank(self, query: str, documents: Iterable[str], /, **keywords: Any) -> "list[Ranked]":
        """Score each document for the query, and give the best first. Keywords: `top`, `truncate`."""
        from jiuzhang_cli.embeddings.request import RankOptions, checked_string, checked_strings

        options = RankOptions.from_keywords(keywords)
        query = checked_string(query, "The query")
        documents = checked_strings(documents, "Document")
        with self._turn(), self.unchanged_weights():
            return self.encoder.rank(self.encoder.read_pairs(query, documents, options), documents, options).results

    @contextmanager
    def _drawing_turn(self) -> Iterator[None]:
        with self._turn(), self.unchanged_weights():
            self._release_text()
            yield

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Wait until no other thread is using the model, and run the block under the session's settings."""
        with self.session.in_use(), self._lock:
            yield

    @contextmanager
    def _alone_with(self, other: "Model | None") -> Iterator[None]:
        """Take this model's turn and the other's, for work that needs the memory of their idle engines."""
        with ExitStack() as stack:
            for model in sorted({self, other or self}, key=id):  # always in one order, so that none can deadlock
                stack.enter_context(model._turn())
                stack.enter_context(model.unchanged_weights())
                model._release_text()
            yield

    @contextmanager
    def _text_turn(self) -> Iterator[None]:
        with self._turn():
            if "pictures" in vars(self):
                self.pictures.release()
            yield

    @cached_property
    def _engine(self) -> TextEngine:
        return TextEngine(self.text, self.name, shared_sizes(self.text, ANSWERS_AT_ONCE))

    def _release_text(self) -> None:
        """Free an idle text engine's caches, without making an engine where there is none."""
        if "_engine" in vars(self) and all(ticket.is_cancelled for ticket in self._engine.tickets):
            del self._engine

    def _submit(self, prompt: str | TextRequest | None, keywords: dict[str, Any]) -> Ticket:
        request = _request(TextRequest, prompt, keywords)
        with self._text_turn():
            return self._engine.submit(request)

    def _events(self, ticket: Ticket) -> Iterator[Event | None]:
        """Step the engine until this answer ends. Another caller's steps advance it too, so it may run ahead."""
        given = 0
        try:
            yield None
            while True:
                with self._turn(), self.unchanged_weights():
                    if given == len(ticket.events) and not ticket.is_finished:
                        self._engine.step()
                    fresh = ticket.events[given:]
                    is_finished = ticket.is_finished
                given += len(fresh)
                yield from (event for event in fresh if not isinstance(event, Failed))
                if is_finished:
                    break
        finally:
            ticket.cancel()
        ticket.result()


def _started(items: Iterator[Item | None]) -> Iterator[Item]:
    """Run a generator to its first None. One that has not started would not cancel its request when it is dropped."""
    next(items)
    return cast("Iterator[Item]", items)


def _shown(events: Iterator[Event]) -> Iterator[str | None]:
    with closing(cast("Generator[Event]", events)):
        yield None
        yield from filter(None, (shown_text([event]) for event in events))


def _request(kind: type[Request], prompt: str | Request | None, keywords: dict[str, Any]) -> Request:
    if isinstance(prompt, kind):
        return _with_keywords(kind, prompt, keywords)
    if prompt is not None and "prompt" in keywords:
        raise UsageError("`prompt` is given twice.")
    return kind.from_keywords({"prompt": prompt} | keywords)


def _with_keywords(kind: type[Request], base: Request | None, keywords: dict[str, Any]) -> Request:
    return kind.from_keywords((vars(base) if base else {}) | keywords)
