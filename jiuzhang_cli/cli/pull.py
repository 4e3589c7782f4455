"""jz pull"""

from dataclasses import dataclass

import click

from jiuzhang_cli.cli.console import Console, as_json, write
from jiuzhang_cli.cli.flags import Reporting, complete_model, examples, flags
from jiuzhang_cli.declared import option
from jiuzhang_cli.runtime.options import Options


@dataclass(frozen=True, kw_only=True)
class PullFlags(Reporting):
    force: bool = option("Fetch it anew, to mend or update a cached copy.", default=False)


@click.command("pull", epilog=examples("jz pull smollm2", "jz pull sd15 --variant fp16"))
@click.argument("model", shell_complete=complete_model)
@flags("own", PullFlags)
@flags("keywords", Options, only=["revision", "variant"], as_keywords=True)
def command(model: str, own: PullFlags, keywords: dict[str, str]) -> None:
    """Fetch and check a model, so that later runs need no network.

    MODEL is an alias or a hub id. A local model is only checked. Its folder is printed.
    """
    from jiuzhang_cli.model import Model
    from jiuzhang_cli.pulling import pull_model

    loaded = Model(model, Options.from_keywords(keywords | {"device": "cpu"}), Console(own.quiet).note, dry=True)
    if own.force:
        loaded.source.distrust_cache()
    folder = pull_model(loaded)
    write(as_json({"model": model, "folder": str(folder)}) if own.json else f"{folder}\n")
