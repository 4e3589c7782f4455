"""Comparing a traced run with the same work in transformers or diffusers."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from jiuzhang_cli.checkpoints.gguf.source import GgufSource
from jiuzhang_cli.checkpoints.sources.single_file import SingleFile
from jiuzhang_cli.declared import options_of
from jiuzhang_cli.embeddings.model import Encoding
from jiuzhang_cli.embeddings.request import EmbedOptions, RankOptions
from jiuzhang_cli.engine.scheduler import Event
from jiuzhang_cli.engine.states import rows_of
from jiuzhang_cli.errors import ModelError, UsageError
from jiuzhang_cli.families.registry import PIPELINES, model_type, resolve
from jiuzhang_cli.images.prompt_syntax import AS_WORDS, is_weighted
from jiuzhang_cli.images.request import ImageRequest
from jiuzhang_cli.inspection.child import Child
from jiuzhang_cli.inspection.divergence.comparison import RecordingComparison, compare_with_recording
from jiuzhang_cli.inspection.divergence.isolation import Dictation, IsolatedComparison, Isolation, save_own_error_plot
from jiuzhang_cli.inspection.divergence.layers import save_error_plot
from jiuzhang_cli.inspection.divergence.matching import Matching
from jiuzhang_cli.inspection.divergence.names import NameMap
from jiuzhang_cli.inspection.divergence.replays import EncoderReplay, Files, ImageReplay, Logs, TextReplay, TextRun
from jiuzhang_cli.inspection.tracing.log_format import Record
from jiuzhang_cli.inspection.tracing.log_reading import TraceLog, read_log
from jiuzhang_cli.inspection.tracing.log_writing import LogWriter
from jiuzhang_cli.inspection.tracing.options import DiffOptions
from jiuzhang_cli.inspection.tracing.recorder import Recorder
from jiuzhang_cli.model import Model
from jiuzhang_cli.multimodal.prompts import Prompt
from jiuzhang_cli.text.answer import Answer
from jiuzhang_cli.text.scripted import write

if TYPE_CHECKING:
    from jiuzhang_cli.images.drawing import Drawing

PACKAGES = {"transformers": ("transformers",), "diffusers": ("diffusers", "transformers")}
# jz has fetched the files. A library that cannot reach the hub cannot fetch code from it either.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
MEMORY_NEED = "It needs room for the whole model in float32."
# The fields of a request that an `Oracle` passes on. Any other is refused, and so is one that is added later.
REPEATED_IMAGE_FIELDS = (
    *("prompt", "size", "steps", "guidance", "negative", "count", "sampler", "seed", "prediction_type"),
    *("image", "image_size", "no_prefix_cache", "init", "strength", "lora"),
    *("mask", "vae", "text_encoder", "clip_skip", "spacing", "prompt_syntax"),
    *("control", "control_image", "control_weight"),
)


class Against:
    """One comparison of a traced run with a reference library.

    Call `check` and `follow`, make it a listener of the run's steps, and then call `compare`.
    """

    model: Model
    process: Child
    work: "Answer | Drawing | Encoding"
    comparison: RecordingComparison

    def __init__(self, library: str, options: DiffOptions, isolates: bool, stack: ExitStack) -> None:
        if not all(map(find_spec, PACKAGES[library])):
            raise UsageError(f"{library} is not installed. Run: pip install {' '.join(PACKAGES[library])}")
        self.library = library
        self.options = options
        self.isolates = isolates
        self._repeat: Recorder | None = None
        self.name_map = NameMap.read(options.map)
        self.stack = stack
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="jz-against-")))
        self.logs = Logs(folder / "ours.jsonl", folder / "theirs.jsonl")
        self.log = stack.enter_context(closing(LogWriter(self.logs.ours, "jz", {"stats": True})))
        self.text = TextReplay(cached=[], runs=[])

    def check(self, model: Model, draws: bool) -> None:
        """Refuse a model that the library cannot run, and start its process.

        `draws` if the request is for a picture.
        """
        self.model = model
        if draws:
            self._refuse_lack_of_pipeline()
        library = "diffusers" if draws else "transformers"
        if library != self.library:
            raise UsageError(f"{self.library} cannot repeat this command. Use `against={library}`.")
        if model.options.random_weights:
            raise UsageError("`against` needs weights that both sides can read, so it cannot go with `random_weights`.")
        if model.options.lora:
            raise UsageError(f"`against` cannot give `lora` to {self.library}. Drop one.")
        self._refuse_lone_file()
        self.process = Child(self.library, self.stack, environment=OFFLINE, needs=MEMORY_NEED)
        self.process.call(f"divergence.with_{self.library}:check", model.name, self._kind())

    def follow(self, work: "Answer | Drawing | Encoding") -> None:
        """Note the work to repeat, and refuse a request that the library cannot be given.

        The ids that jz feeds stand for a text prompt.
        """
        self.work = work
        if isinstance(work, Encoding):
            if isinstance(self.model.source, GgufSource):
                raise UsageError("transformers reads no encoder's GGUF file. For `against`, use the model's folder.")
            if renamed := model_type(self._kind()).oracle_names:
                self.name_map = self.name_map.over(resolve(renamed))
            work.shares_runs = False  # transformers packs no texts
            return
        if isinstance(work, Answer):
            if work.edits:
                raise UsageError(f"`against` cannot give `edit` to {self.library}. Drop one.")
            if work.pictures and isinstance(self.model.source, GgufSource):
                raise UsageError("transformers reads no mmproj file. For `against` with `image`, use a model's folder.")
            if work.pictures and not model_type(self._kind()).oracle_pictures:
                raise UsageError(f"`against` cannot give `image` to {self.library} for this model. Drop one.")
            if isinstance(self.model.source, GgufSource) and work.longest_short_text < work.context:
                raise UsageError("transformers ignores a GGUF file's LongRoPE. For `against`, use the model's folder.")
            self.text = self.text._replace(pictures=work.pictures.originals if work.pictures else ())
            return
        if any(is_weighted(text, work.request.prompt_syntax) for text in work.request.texts):
            raise UsageError(f"`against` cannot give a prompt's weights to diffusers. {AS_WORDS}")
        given = filter(work.request.is_set, options_of(ImageRequest))
        if refused := [name for name in given if name not in REPEATED_IMAGE_FIELDS]:
            raise UsageError(f"`against` cannot give `{refused[0]}` to {self.library}. Drop one.")

    def __call__(self, record: Record, event: Event) -> None:
        if isinstance(self.work, Answer) and event.index == 0 and "ids" in event.buffers:
            ids = event.buffers["ids"].numpy()[0].tolist()
            table = next(step.reads[-1] for step in event.stage.plan.steps if step.action == "update_cache")
            start = rows_of(event.buffers[table].numpy())[0].start
            if not self.text.runs:
                self.text.cached.extend(self.work.prompt_ids[:start])
            self.text.runs.append(TextRun(ids, start, len(self.work.ids)))

    def compare(self, results: Sequence[Any]) -> None:
        """Have the library repeat the work, and compare the two. `results` are the token ids or the pictures."""
        self.log.mark_end(results)
        self._replay(self.logs)
        ours = _read_as(self.logs.ours, "jz")
        theirs = _read_as(self.logs.theirs, self.library)
        self.comparison = compare_with_recording(ours, theirs, self.name_map, self.options, every_part=True)
        if self.isolates and self.comparison.compared:
            self._isolate(ours, theirs, results)

    def observe_repeat(self, event: Event) -> None:
        """Take a step that runs after the traced run has ended."""
        if self._repeat:
            self._repeat(event)

    def save_plot(self, path: Path, title: str) -> None:
        options = self.model.options
        lossy = "".join(f", {choice}" for choice in (options.quant, options.dtype) if choice not in ("none", "auto"))
        title = f"{title}{lossy}, against {self.library}"
        comparison = self.comparison
        if isinstance(comparison, IsolatedComparison):
            save_own_error_plot(comparison.own_errors, self.options.rtol, f"{title}, each layer isolated", path)
        else:
            save_error_plot(comparison.layers, comparison.first_difference, self.options.rtol, title, path)

    def _replay(self, logs: Logs) -> None:
        threads = self.model.session.device.threads
        if isinstance(self.work, Answer):
            self.process.call("divergence.with_transformers:replay", self._files(), self.text, logs, threads)
        elif isinstance(self.work, Encoding):
            texts = EncoderReplay(self.work.texts, self.model.encoder.ranks)
            self.process.call("divergence.with_transformers:replay_encoder", self._files(), texts, logs, threads)
        else:
            settings = replace(self.work.settings, size=self.work.drawn_size)
            pictures = ImageReplay(self.work.request, settings, self.work.seeds)
            self.process.call("divergence.with_diffusers:replay", self._files(), self._kind(), pictures, logs, threads)

    def _isolate(self, ours: TraceLog, theirs: TraceLog, results: Sequence[Any]) -> None:
        """Have the reference save what passes between its layers, and compare a second run that is fed those."""
        isolation = Isolation(ours, Matching(ours, theirs, self.name_map, self.options), self.logs.theirs.parent)
        self._replay(self.logs._replace(wanted=isolation.wanted))
        path = self.logs.ours.with_stem("isolated")
        with closing(LogWriter(path, "jz", {"stats": True})) as log:
            self._repeat = Recorder([isolation], stats=True, logs=[log])
            self._run_again(results)
            log.mark_end(results)
        repeated = compare_with_recording(_read_as(path, "jz"), theirs, self.name_map, self.options, every_part=True)
        self.comparison = IsolatedComparison(**vars(repeated), own_errors=isolation.own_errors())

    def _run_again(self, results: Sequence[Any]) -> None:
        work = self.work
        self.model.session.scheduler.iterations.clear()
        with self.model.unchanged_weights():
            if isinstance(work, Answer):
                prompt = Prompt(list(work.prompt_ids), work.pictures)
                write(self.model.text, prompt, Dictation(results), None, 0, lambda: None, no_lookahead=True)
            elif isinstance(work, Encoding) and self.model.encoder.ranks:
                self.model.encoder.rank(work, [""] * len(work.texts), RankOptions())
            elif isinstance(work, Encoding):
                self.model.encoder.embed(work, EmbedOptions())
            else:
                self.model.pictures.forget_request()
                for seed in work.seeds:
                    work.picture(seed)

    def _refuse_lack_of_pipeline(self) -> None:
        source = self.model.source
        if source.is_text_model():
            kind = source.config("config.json").get("model_type", str, "unknown")
            raise ModelError(
                f"{self.model.name} ({kind}) has no reference for pictures: it is not a diffusers pipeline, "
                "and a checkpoint's own code is never run."
            )
        self.model.check()
        index = source.config("model_index.json")
        pipeline = PIPELINES[index.get("_class_name", str)]
        if not pipeline.oracle:
            raise ModelError(f"{self.model.name} has no reference: jz cannot have diffusers run {pipeline.title}.")
        # diffusers imports whichever library the index names for a part, from the checkpoint's folder too.
        for part, entry in index.values.items():
            names_a_library = isinstance(entry, list) and entry and isinstance(entry[0], str)
            if names_a_library and part != "safety_checker" and entry[0] not in PACKAGES:
                raise ModelError(f"{self.model.name} takes its {part} from {entry[0]!r}, whose code is never run.")

    def _refuse_lone_file(self) -> None:
        source = self.model.source
        if isinstance(source, SingleFile) and not source.borrows_configs:
            raise UsageError("diffusers needs configs for a single file. Name a model that has them with `config`.")
        if isinstance(source, GgufSource) and not source.conversion.has_reference:
            kind = self._kind()
            raise UsageError(f"transformers cannot read a GGUF file of {kind}. For `against`, use the model's folder.")
        if source.checkpoint:
            raise UsageError(f"{self.library} reads a model's folder, not one file in it. Give `model` the folder.")

    def _kind(self) -> str:
        """Name the architecture as the library knows it."""
        if self.library == "transformers":
            return self.model.source.config("config.json").get("model_type", str)
        return self.model.source.config("model_index.json").get("_class_name", str)

    def _files(self) -> Files:
        source = self.model.source
        if isinstance(source, SingleFile):
            return Files(source.companion.need("model_index.json").parent, None, [source.path.absolute()])
        if isinstance(source, GgufSource):
            pieces = [source.need(file).absolute() for file in source.named_weight_files()]
            return Files(pieces[0].parent, None, pieces)
        index = "config.json" if source.is_text_model() else "model_index.json"
        return Files(source.need(index).parent.absolute(), source.variant)


def _read_as(path: Path, side: str) -> TraceLog:
    """Read a log under the name of its side, so that no message names a scratch file."""
    log = read_log(path)
    log.path = Path(side)
    return log
