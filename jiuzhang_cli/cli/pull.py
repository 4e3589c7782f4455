"""jz pull"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from jiuzhang_cli.cli.commands import Command, examples
from jiuzhang_cli.cli.console import Console, as_json, write
from jiuzhang_cli.cli.flags import Reporting, complete_model, flags
from jiuzhang_cli.declared import option
from jiuzhang_cli.runtime.options import Options


@dataclass(frozen=True, kw_only=True)
class PullFlags(Reporting):
    force: bool = option("Fetch it anew, to mend or update a cached copy.", default=False)


app = typer.Typer(add_completion=False)


@app.command("pull", cls=Command, epilog=examples("jz pull smollm2", "jz pull sd15 --variant fp16"))
@flags("own", PullFlags)
@flags("keywords", Options, only=["revision", "variant"], as_keywords=True)
def command(
    *,
    model: Annotated[str, typer.Argument(metavar="MODEL", hidden=True, autocompletion=complete_model)],
    own: PullFlags,
    keywords: dict[str, str],
) -> None:
    """Fetch and check a model, so that later runs need no network.

    MODEL is an alias or a hub id. A local model is only checked. Its folder is printed. An alias's draft model is
    fetched too.
    """
    from jiuzhang_cli.checkpoints.sources.source import DRAFTS, Alias
    from jiuzhang_cli.model import Model
    from jiuzhang_cli.pulling import pull_model

    def pulled(name: str, keywords: dict[str, str]) -> Path:
        loaded = Model(name, Options.from_keywords(keywords | {"device": "cpu"}), Console(own.quiet).note, dry=True)
        if own.force:
            loaded.source.distrust_cache()
        return pull_model(loaded)

    folder = pulled(model, keywords)
    if model in DRAFTS:
        pulled(Alias(DRAFTS[model]), {})
    write(as_json({"model": model, "folder": str(folder)}) if own.json else f"{folder}\n")
