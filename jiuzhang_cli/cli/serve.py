"""jz serve"""

import signal
from functools import partial
from importlib.util import find_spec

import typer

from jiuzhang_cli.cli import generating
from jiuzhang_cli.cli.commands import Command, examples
from jiuzhang_cli.cli.console import Console, write
from jiuzhang_cli.cli.flags import ModelFlag, Reporting, flags
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.runtime.options import Options
from jiuzhang_cli.server.options import ServerOptions

EXAMPLES = examples("jz serve", "jz serve -m smollm2 --port 8080", "jz serve --host 0.0.0.0 --api-key SECRET")


app = typer.Typer(add_completion=False)


@app.command("serve", cls=Command, epilog=EXAMPLES)
@flags("own", ServerOptions)
@flags("reporting", Reporting, only=["quiet"])
@flags("options", Options, without=["config"])
def command(*, model: ModelFlag = None, own: ServerOptions, reporting: Reporting, options: Options) -> None:
    """Serve a model through OpenAI's and Anthropic's APIs.

    Its address is printed once it is ready. -m and the engine's options are for the text model. The other models
    take only the device, the threads and the memory.
    """
    if missing := [name for name in ("starlette", "uvicorn", "prometheus_client") if not find_spec(name)]:
        raise UsageError(f"`jz serve` needs {' and '.join(missing)}. In a clone, run: pip install '.[serve]'")
    from jiuzhang_cli.checkpoints.sources.source import Alias
    from jiuzhang_cli.embeddings.model import EmbeddingModel
    from jiuzhang_cli.server.app import Models, Server, served_model
    from jiuzhang_cli.server.routes.embeddings import EncoderWorker

    console = Console(reporting.quiet)
    generating.note_random_weights(options, console)
    text_model = served_model(generating.chosen_model(model, "text"), options, console.note)
    _ = text_model.text.tokenizer  # so that a fault in a model shows before any client comes
    shared = Options(device=options.device, threads=options.threads, max_memory=options.max_memory)
    opener = partial(served_model, options=shared, note=console.note, beside=text_model)
    image_name = generating.chosen_model(own.image_model, "image")
    image_model = opener(image_name)
    if not isinstance(image_name, Alias):  # the bundled default is opened by its first request
        _ = image_model.pictures
    embedder = EncoderWorker(
        generating.chosen_model(own.embedding_model, "embedding"), opener, EmbeddingModel.check_embeds
    )
    ranker = EncoderWorker(generating.chosen_model(own.rank_model, "rank"), opener, EmbeddingModel.check_ranks)
    if callable(signal.getsignal(signal.SIGHUP)):  # its handler raises, and a request's handling would swallow that
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
    server = Server(Models(text_model, image_model, embedder, ranker), own, console.note)
    server.serve_until_stopped(lambda address: write(f"{address}\n"))
