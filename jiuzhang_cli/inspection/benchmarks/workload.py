"""What a benchmark is asked to do: the command's options, and the work that every contender is given."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any, Self

from jiuzhang_cli.declared import Declared, option, options_of
from jiuzhang_cli.inspection.figures import check_plot_name
from jiuzhang_cli.runtime.options import Options

if TYPE_CHECKING:
    from jiuzhang_cli.images.request import ImageRequest

# As in llama-bench: a prompt into an empty cache, and single tokens from an empty cache.
PREFILL_TOKENS = 512
DECODE_TOKENS = 128
# So many sequences also decode together, for at most so many steps.
BATCH_SIZE = 16
BATCH_STEPS = 16
# A whole command's answer, and its prompt for a model with no chat template.
COMMAND_TOKENS = 16
COMMAND_PROMPT_TOKENS = 8
WARM_UP_STEPS = 2
TEXT_PROMPT = "Why do ponds freeze from the top?"
# How well a draft guesses depends on the text, so whole answers to prose, code and sums are timed.
ANSWER_PROMPTS = (
    TEXT_PROMPT,
    "Write a Python function that counts the words in a file.",
    "A pond holds 1,200 litres and loses 35 a day. When is it half empty? Show your steps.",
)
IMAGE_PROMPT = "a red apple"
DEFAULT_SEGMENTS = "text:32,img0:32x32,img1:32x32,text:32,target:32x32"
# The lowest ids are usually control tokens.
FIRST_TOKEN_ID = 100
# Which fields, of the workload or of its options, a report of each kind states.
MODEL_CONDITIONS = ("model", "random_weights", "backend", "quant")
CONDITIONS = {
    "text": (*MODEL_CONDITIONS, "context", "prefill_tokens", "decode_tokens"),
    "quality": MODEL_CONDITIONS,
    "embed": MODEL_CONDITIONS,
    "image": (*MODEL_CONDITIONS, "size", "images", "image_size"),
    "attention": ("segments",),
}


def milliseconds(work: Callable[..., object], *arguments: Any) -> float:
    start = perf_counter()
    work(*arguments)
    return 1000 * (perf_counter() - start)


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The work that every contender is given.

    Our own starts first, and settles for the others what the command left to the model or the machine.
    """

    kind: str
    model: str
    options: Options
    context: int = 0  # tokens already in the cache when decoding is timed
    reference: str | None = None  # the model that quality is measured from, if not this one with no `quant`
    segments: str = DEFAULT_SEGMENTS
    size: tuple[int, int] | None = None
    steps: int | None = None
    images: tuple[str, ...] = ()
    image_size: int | None = None
    scratch: str = ""  # a folder that the contenders share

    # Our own contender settles these, as well as the size and the options' device and threads.
    folder: str = ""  # the model's
    can_rewind: bool = True  # whether a cache can be cut to any length, which a recurrent state cannot
    gguf_file: str = ""  # the first one, if the model is in GGUF files
    arithmetic: str = "float32"
    vocabulary: int = 0
    prefill_tokens: int = PREFILL_TOKENS
    decode_tokens: int = DECODE_TOKENS
    has_chat: bool = True
    has_draft: bool = False
    peer_steps: int = 0  # `steps`, or the model's own
    guidance: float = 1.0

    def with_options(self, **changes: Any) -> Self:
        return replace(self, options=replace(self.options, **changes))

    @property
    def threads(self) -> int:
        """Return the count of threads, which only a settled workload has."""
        assert self.options.threads
        return self.options.threads

    def image_request(self) -> "ImageRequest":
        """Make the request that every contender draws, with its references read."""
        from jiuzhang_cli.images.request import ImageRequest

        fields = {"size": self.size, "steps": self.steps, "image": self.images, "image_size": self.image_size}
        return ImageRequest.from_keywords({"prompt": IMAGE_PROMPT, **fields}).with_pictures_read(
            self.options.max_memory
        )

    def token_ids(self, count: int) -> list[int]:
        return [(FIRST_TOKEN_ID + index) % self.vocabulary for index in range(count)]

    def conditions(self) -> dict[str, Any]:
        fields = vars(self) | vars(self.options)
        names = ("kind", *CONDITIONS[self.kind], "threads", "arithmetic")
        reference = {"reference": self.reference} if self.reference else {}
        return {name: fields[name] for name in names} | reference | {"batch": 1}

    def command_line(self) -> list[str]:
        """List the arguments of the whole `jz` run that is timed from outside, imports and all."""
        makers = {"text": self._text_arguments, "image": self._image_arguments, "embed": lambda: ["embed", TEXT_PROMPT]}
        return [*makers[self.kind](), f"--model={self.model}", *self._option_flags()]

    def _text_arguments(self) -> list[str]:
        ids = ",".join(map(str, self.token_ids(COMMAND_PROMPT_TOKENS)))
        prompt = TEXT_PROMPT if self.has_chat else f"--ids={ids}"
        return ["gen-text", prompt, f"--max-tokens={COMMAND_TOKENS}", "--ignore-eos", "--temperature=0"]

    def _image_arguments(self) -> list[str]:
        assert self.size
        width, height = self.size
        arguments = ["gen-image", IMAGE_PROMPT, f"--size={width}x{height}", f"--output={Path(self.scratch, 'jz.png')}"]
        arguments += [f"--image={file}" for file in self.images]
        if self.steps:
            arguments.append(f"--steps={self.steps}")
        if self.image_size:
            arguments.append(f"--image-size={self.image_size}")
        return arguments

    def _option_flags(self) -> list[str]:
        flags = []
        for name, rules in options_of(Options).items():
            value = getattr(self.options, name)
            if name == "lora":
                flags += [f"{rules.flag}={path}:{weight}" for path, weight in value]
            elif value != rules.default:
                unit = "B" if name == "max_memory" else ""
                flags.append(rules.flag if value is True else f"{rules.flag}={value}{unit}")
        return flags


DEFAULT_RUNS = 5
DEFAULT_MAX_REGRESSION = 10


@dataclass(frozen=True, kw_only=True)
class BenchOptions(Declared):
    runs: int | None = option(f"Rounds after a warm-up. Default: {DEFAULT_RUNS}.", "N", least=1, most=1000)
    against: tuple[str, ...] = option(
        "Also run llama.cpp, transformers, diffusers, openvino, onnxruntime or sentence-transformers. Repeatable.",
        "PEER[,PEER]",
        default=(),
    )
    baseline: Path | None = option("An earlier --json report to compare with.", "FILE")
    max_regression: float | None = option(
        f"Exit 1 past this. Default: {DEFAULT_MAX_REGRESSION}.", "PCT", least=0, most=1_000_000
    )
    partial: bool = option("Accept a baseline that has only some of the figures, and compare those.", default=False)
    plot: Path | None = option("Draw the results (.png, .svg, .pdf).", "FILE")
    context: int | None = option("Time decoding after this many tokens.", "N", least=1)
    decode_tokens: int | None = option(f"Tokens to decode in each run. Default: {DECODE_TOKENS}.", "N", least=1)
    reference: str | None = option("For quality, the model to compare with, such as a GGUF file's original.", "MODEL")
    segments: str | None = option("For attention, as in jz mask.", "LAYOUT")

    def check(self) -> None:
        self.refuse_without("baseline", "max_regression", "partial")
        check_plot_name(self.plot)

    @property
    def peers(self) -> list[str]:
        names = [name.strip().lower() for listed in self.against for name in listed.split(",")]
        return list(dict.fromkeys(names))

    @property
    def allowed_percent(self) -> float:
        return DEFAULT_MAX_REGRESSION if self.max_regression is None else self.max_regression
