"""jz gen-text"""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jiuzhang_cli.batches.options import BatchOptions
from jiuzhang_cli.cli import generating, stdin
from jiuzhang_cli.cli.commands import Command, examples
from jiuzhang_cli.cli.console import CONTROL_CHARACTERS, Console, as_json, write
from jiuzhang_cli.cli.flags import ModelFlag, Reporting, flags
from jiuzhang_cli.cli.leaving import keep_until_exit
from jiuzhang_cli.declared import option
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.files import check_outputs, write_whole
from jiuzhang_cli.runtime.options import Options
from jiuzhang_cli.text.events import Failed, TextResult, Token, printed_text
from jiuzhang_cli.text.request import NO_LIMIT, TextRequest
from jiuzhang_cli.text_input import STDIN

if TYPE_CHECKING:
    from jiuzhang_cli.text.answer import Answer
    from jiuzhang_cli.text.model import TextModel
    from jiuzhang_cli.text.prompt_cache import PromptCache

EXAMPLES = examples(
    'jz gen-text "Why do ponds freeze from the top?"',
    'jz gen-text --raw "Once upon a time" -n 64 --temperature 0.8 --seed 1',
    'jz gen-text "When is high tide in Brest?" --tools tools.json --json',
    'jz gen-text "Summarise this." --json < notes.txt',
    "jz gen-text --batch prompts.txt -o results.jsonl --resume",
)


@dataclass(frozen=True, kw_only=True)
class TextFlags(Reporting):
    output: Path | None = option("Write here, not to stdout.", "FILE", short="-o")
    prompt_cache: Path | None = option("Keep the prompt's state here, for later commands.", "FILE")
    no_stdin: bool = option("Never read stdin. Otherwise piped text goes before the PROMPT.", default=False)


app = typer.Typer(add_completion=False)


@app.command("gen-text", cls=Command, epilog=EXAMPLES)
@flags("keywords", TextRequest, without=["prompt", "parallel_tool_calls"], as_keywords=True)
@flags("own", TextFlags)
@flags("batch", BatchOptions)
@flags("options", Options, without=["config"])
def command(
    *,
    ctx: typer.Context,
    prompt: Annotated[str | None, typer.Argument(metavar="PROMPT", hidden=True)] = None,
    model: ModelFlag = None,
    keywords: dict[str, Any],
    own: TextFlags,
    batch: BatchOptions,
    options: Options,
) -> None:
    """Continue a prompt with a language model, streaming the text.

    With no PROMPT, or -, the prompt is read from stdin. The default model is JZ_TEXT_MODEL, or smollm2.
    """
    tracing: generating.Tracing | None = ctx.obj
    console = Console(own.quiet or bool(tracing and tracing.quiet))
    name = generating.chosen_model(model, "text")
    output = None if own.output == Path("-") else own.output
    generating.note_random_weights(options, console)
    if batch.batch is not None:
        from jiuzhang_cli.cli.batching import batch_keywords

        keywords = batch_keywords(keywords, prompt, tracing)
        if own.prompt_cache:
            raise UsageError("`prompt_cache` cannot go with `batch`, whose rows already share their prefixes.")
        answer_batch(keywords, name, options, batch, output, console)
        return
    if options.chat_template and (keywords.get("raw") or "ids" in keywords):
        raise UsageError("`chat_template` cannot take effect with `raw` or `ids`.")
    if "logprobs" in keywords and not own.json:
        raise UsageError("`logprobs` appears only in the JSON. Add `json`.")
    if tracing:
        tracing.check_output(own.output, own.json and not output)
    if own.prompt_cache and (tracing or "image" in keywords):
        raise UsageError(f"`prompt_cache` cannot go with {'`jz trace`' if tracing else '`image`'}.")
    outputs = [output, own.prompt_cache, *(tracing.outputs if tracing else ())]
    inputs = list(generating.input_files(TextRequest, keywords))
    check_outputs(outputs, inputs if own.no_stdin else [*inputs, STDIN], optional=own.prompt_cache)
    piped = stdin.OptionalStdin(console.note)
    prompt = whole_prompt(prompt, keywords, own.no_stdin, stdin_is_taken=STDIN in inputs, piped=piped)
    request = TextRequest(**keywords, prompt=prompt)

    from jiuzhang_cli.text.beginning import begin_answer
    from jiuzhang_cli.text.engine import TextEngine
    from jiuzhang_cli.text.sizing import lone_sizes, shared_sizes

    loaded = generating.open_model(name, options, console, tracing)
    generating.spare_model_files(loaded, outputs, optional=own.prompt_cache)
    prompt_cache = opened_cache(own.prompt_cache, loaded.text)
    answer = begin_answer(loaded.text, request)
    refuse_idle_effort(keywords, answer.thinking is not None)
    loaded.text.session.weights.forms.expect_only(answer.most_passes, len(answer.prompt_ids))
    keeps_prompt = prompt_cache is not None
    sizes = lone_sizes(answer, keeps_prompt)
    if request.max_tokens == NO_LIMIT and not loaded.text.fit(sizes):  # then it may go on while the memory lasts
        sizes = shared_sizes(loaded.text, answers=1)
    engine = TextEngine(loaded.text, name, sizes, bookmarks=keeps_prompt)
    keep_until_exit(engine)
    ticket = engine.enqueue(answer)
    if tracing:
        tracing.begin(loaded, answer.sampler.seed, answer)
    streams = not (own.json or output or tracing)
    progress = console.progress("Writing", answer.most_tokens, wanted=not (streams or tracing))
    caching = prompt_cache.serving(engine, answer) if prompt_cache else nullcontext()
    with loaded.unchanged_weights(), caching, progress as advance:
        if streams:
            for piece in filter(None, printed_text(engine.events(ticket))):
                write(piece)
        for event in engine.events(ticket):
            if isinstance(event, Token):
                advance("")
    printed = "".join(printed_text(ticket.events))
    if streams and isinstance(ticket.events[-1], Failed) and printed:
        write("\n")  # so that the error does not read as part of the answer
    piped.check_nothing_came()

    result = ticket.result()
    text = (
        as_json(result.as_json()) if own.json else unprinted_text(result, printed, loaded.text.has_tokenizer, streams)
    )
    if output:
        text = CONTROL_CHARACTERS.sub("", text) if output.is_char_device() else text  # it may be a terminal
        write_whole(output, text.encode(errors="surrogateescape"))
    if tracing:
        counts = {"prompt_tokens": len(result.prompt_ids), "generated_tokens": len(result.token_ids)}
        tracing.report(counts | {"tokens": sum(counts.values())}, result.token_ids)
        return
    if not output:
        write(text)
    add_notes(answer, own.json, console)


def answer_batch(
    keywords: dict[str, Any], model: str, options: Options, batch: BatchOptions, output: Path | None, console: Console
) -> None:
    from jiuzhang_cli.batches.text_rows import TextRows
    from jiuzhang_cli.cli.batching import run_batch

    def shown(result: dict[str, Any]) -> str:
        return "" if output else as_json(result)

    make_kind = partial(TextRows, budget=options.max_memory)
    run_batch(make_kind, keywords, model, options, batch, output, shown, console)


def refuse_idle_effort(keywords: dict[str, Any], thinks: bool) -> None:
    """Refuse a typed effort for a model that does not think. In a request it passes, since clients send it to any."""
    if keywords.get("reasoning_effort", "none") != "none" and not thinks:
        raise UsageError("`reasoning_effort` cannot take effect: this is not a chat with a thinking model.")


def opened_cache(path: Path | None, model: "TextModel") -> "PromptCache | None":
    if path is None:
        return None
    from jiuzhang_cli.text.prompt_cache import PromptCache

    return PromptCache(path, model)


def whole_prompt(
    argument: str | None, keywords: dict[str, Any], no_stdin: bool, stdin_is_taken: bool, piped: stdin.OptionalStdin
) -> str | None:
    """Join the text on stdin, a blank line and the argument. `stdin_is_taken` if a flag names it as its file."""
    has_other_prompt = "messages" in keywords or "ids" in keywords
    needs_stdin = argument == "-" or (argument is None and not has_other_prompt)
    if needs_stdin and no_stdin:
        raise UsageError("Give a PROMPT: with `no_stdin` it cannot come from stdin.")
    if needs_stdin and stdin_is_taken:
        raise UsageError("Give a PROMPT: stdin cannot hold both it and a file.")
    if needs_stdin:
        return stdin.read_prompt()
    text = "" if no_stdin or stdin_is_taken else piped.read()
    if not text:
        return argument
    if "ids" in keywords:
        raise UsageError("There is text on stdin, which cannot join `ids`. `no_stdin` leaves it.")
    piped.note(f"Read {len(text):,} characters from stdin into the prompt.")
    return f"{text}\n\n{argument}" if argument else text


def unprinted_text(result: TextResult, printed: str, has_tokenizer: bool, was_streamed: bool) -> str:
    """Give what is still to be written of a plain answer, which ends with a line end."""
    if not has_tokenizer:
        return ",".join(map(str, result.token_ids)) + "\n"
    line_end = "" if printed.endswith("\n") else "\n"
    return line_end if was_streamed else printed + line_end


def add_notes(answer: "Answer", json: bool, console: Console) -> None:
    if answer.finish_reason == "length":
        console.note(f"The answer was cut at {answer.max_tokens} tokens. Raise -n for more.")
    elif answer.finish_reason == "context":
        console.note(f"The answer was cut at the end of the model's context, {answer.context} tokens.")
    if (answer.sampler.settings.temperature or answer.pictures) and not json:
        console.note(f"Seed: {answer.sampler.seed}")
