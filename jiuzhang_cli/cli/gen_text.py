"""jz gen-text"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from jiuzhang_cli.cli import options, prompts
from jiuzhang_cli.cli.console import Console, as_json, write
from jiuzhang_cli.cli.options import within
from jiuzhang_cli.errors import RunError, UsageError
from jiuzhang_cli.pipelines.files import check_writable, write_whole

EXAMPLES = (
    'jz gen-text "Why do ponds freeze from the top?"',
    'jz gen-text --raw "Once upon a time" -n 64 --temperature 0.8 --seed 1',
    'jz gen-text --system "Summarise this." --json < notes.txt',
)


def sampling_option(help: str, **settings: Any) -> Any:
    return Option(help=help, rich_help_panel="Sampling", **settings)


def gen_text(
    context: Context,
    prompt: Annotated[str | None, Argument(help="Read from stdin if absent or -.")] = None,
    model: options.Model = None,
    max_tokens: Annotated[int, Option("-n", "--max-tokens", min=1, metavar="N", help="Stop after this many.")] = 512,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system message.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    messages: Annotated[Path | None, Option(metavar="FILE", help="A conversation as OpenAI-style JSON.")] = None,
    ids: Annotated[str | None, Option(metavar="1,2,3", help="The prompt as token ids.")] = None,
    template_arg: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="A chat template variable.")] = None,
    temperature: Annotated[float | None, sampling_option("0 is greedy.", metavar="T", callback=within(0, 100))] = None,
    top_k: Annotated[int | None, sampling_option("Keep the K likeliest; 0 keeps all.", metavar="K", min=0)] = None,
    top_p: Annotated[
        float | None, sampling_option("Keep the likeliest that add up to P.", metavar="P", callback=within(0, 1, True))
    ] = None,
    min_p: Annotated[
        float | None, sampling_option("Drop those under P times the best.", metavar="P", callback=within(0, 1))
    ] = None,
    repetition_penalty: Annotated[
        float | None, sampling_option("Above 1 discourages repeats.", metavar="R", callback=within(0.01, 100))
    ] = None,
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="End before this text. Repeatable.")] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the model's end token.")] = False,
    logprobs: Annotated[int | None, Option(min=1, metavar="K", help="With --json, each token's K likeliest.")] = None,
    schema: Annotated[Path | None, Option(metavar="FILE", help="Answer only in JSON that fits this schema.")] = None,
    seed: options.Seed = None,
    output: Annotated[Path | None, Option("-o", "--output", metavar="FILE", help="Write here, not to stdout.")] = None,
    json: options.Json = False,
    quiet: options.Quiet = False,
    revision: options.Revision = None,
    variant: options.Variant = None,
    random_weights: options.RandomWeights = False,
    device: options.Device = "auto",
    threads: options.Threads = None,
    backend: options.Backend = "tuned",
    quant: options.Quant = "none",
    max_memory: options.MaxMemory = None,
) -> None:
    """Continue a prompt with a language model, streaming the text."""
    given = {"PROMPT": prompt, "--messages": messages, "--ids": ids, "--system": system, "--template-arg": template_arg}
    refuse_clashes({name for name, value in given.items() if value is not None} | ({"--raw"} if raw else set()))
    if logprobs and not json:
        raise UsageError("--logprobs appears only in the JSON. Add --json.")
    stops = [prompts.checked_text(text, "--stop") for text in stop or ()]
    if "" in stops:
        raise UsageError("--stop cannot be empty.")
    if tracing := context.obj:
        tracing.check_output(output, json and not output)
    output = None if output == Path("-") else output
    if output:
        check_writable(output)
    if schema and (stops or ignore_eos):
        raise UsageError("--schema decides where the answer ends, so it cannot go with --stop or --ignore-eos.")
    rules = prompts.read_schema(schema) if schema else None
    variables = prompts.parse_template_arguments(template_arg or [])
    prompt_ids = None if ids is None else prompts.parse_ids(ids)
    chat = read_chat(prompt, system, messages) if prompt_ids is None else []

    console, name, seed = (
        Console(quiet or bool(tracing and tracing.quiet)),
        options.chosen_model(model, "text"),
        options.chosen_seed(seed),
    )
    from jiuzhang_cli.checkpoints.source import locate

    source = locate(name, revision, variant, console.note)
    runtime = options.make_runtime(console, device, backend, threads, max_memory, random_weights, quant)
    if tracing:
        tracing.watch(runtime, name, seed)
    from jiuzhang_cli.pipelines.sampling import Sampling
    from jiuzhang_cli.pipelines.text import TextModel, TextRequest

    engine = TextModel(source, runtime)
    if prompt_ids is None:
        prompt_ids = engine.encode(chat[0]["content"]) if raw else engine.encode_chat(chat, variables)
    filters = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "repetition_penalty": repetition_penalty}
    sampling = Sampling.resolve(engine.generation_config, temperature=temperature, **filters)
    request = TextRequest(prompt_ids, max_tokens, sampling, seed, stops, ignore_eos, logprobs or 0, rules)

    streams = not (json or output or tracing)
    with console.progress("Writing", max_tokens, wanted=not (streams or tracing)) as advance:
        result = engine.generate(request, write if streams else lambda text: advance())
    if schema and result.finish_reason in ("length", "context") and not runtime.dry:
        advice = "Raise -n" if result.finish_reason == "length" else "Shorten the prompt"
        raise RunError(
            f"The JSON was cut short at {len(result.token_ids)} tokens. {advice}, or bound the schema's lengths."
        )
    if json:
        fields = {
            "model": name,
            "prompt_ids": prompt_ids,
            **vars(result),
            "seed": seed,
            "random_weights": random_weights,
        }
        rest = as_json({key: value for key, value in fields.items() if key != "logprobs" or logprobs})
    elif engine.has_tokenizer:
        rest = ("" if streams else result.text) + ("" if result.text.endswith("\n") else "\n")
    else:
        rest = ",".join(map(str, result.token_ids)) + "\n"
    if output:
        write_whole(output, rest.encode(errors="surrogateescape"))
    elif not tracing:
        write(rest)
    if tracing:
        counts = {"prompt_tokens": len(prompt_ids), "generated_tokens": len(result.token_ids)}
        tracing.report(**counts, tokens=sum(counts.values()))
        return

    if result.finish_reason == "length":
        console.note(f"The answer was cut at {max_tokens} tokens. Raise -n for more.")
    elif result.finish_reason == "context":
        console.note(f"The answer was cut at the end of the model's context, {engine.architecture.context} tokens.")
    if sampling.temperature and not json:
        console.note(f"Seed: {seed}")


def refuse_clashes(given: set[str]) -> None:
    clashes = {
        "--ids": ("PROMPT", "--messages", "--system", "--template-arg"),
        "--raw": ("--messages", "--system", "--template-arg"),
        "--messages": ("PROMPT", "--system"),
    }
    for option, others in clashes.items():
        for other in others:
            if {option, other} <= given:
                raise UsageError(f"{option} and {other} cannot be used together. Drop one.")


def read_chat(prompt: str | None, system: str | None, messages: Path | None) -> list[dict[str, Any]]:
    if messages:
        return prompts.read_messages(messages)
    text = prompts.read_prompt(prompt)
    if not text.strip():
        raise UsageError("The prompt is empty.")
    opening = [] if system is None else [{"role": "system", "content": prompts.checked_text(system, "--system")}]
    return [*opening, {"role": "user", "content": text}]
