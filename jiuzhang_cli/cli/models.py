"""jz models"""

import shutil
import sys
from typing import Any

import typer

from jiuzhang_cli.cli.commands import Command, examples
from jiuzhang_cli.cli.console import as_json, write
from jiuzhang_cli.cli.flags import Reporting, flags
from jiuzhang_cli.inspection.tables import table
from jiuzhang_cli.units import format_bytes

HEADINGS = ["alias", "kind", "size", "cached", "licence", "source"]
OTHER_HEADINGS = ["kind", "size", "cached", "also in the hub's cache"]


app = typer.Typer(add_completion=False)


@app.command("models", cls=Command, epilog=examples("jz models", "jz models --json"))
@flags("reporting", Reporting)
def command(*, reporting: Reporting) -> None:
    """List the aliases, and the other models in the hub's cache."""
    from jiuzhang_cli.checkpoints.catalogue import VARIANTS, is_cached, other_cached_models
    from jiuzhang_cli.checkpoints.sources.source import ALIASES
    from jiuzhang_cli.families.registry import PUBLISHED

    models = [
        {
            "alias": alias,
            "kind": entry.kind,
            "source": ALIASES[alias] if isinstance(ALIASES[alias], str) else "bundled",
            "bytes": entry.nbytes,
            "licence": entry.licence,
            "cached": is_cached(alias),
            "cached_variants": [variant for variant in VARIANTS if is_cached(alias, variant)],
        }
        for alias, entry in PUBLISHED.items()
    ]
    others = [
        {
            "model": other.model,
            "kind": other.kind,
            "bytes": other.nbytes,
            "cached": other.is_whole,
            "cached_variants": other.variants,
            "revision": other.revision,
        }
        for other in other_cached_models()
    ]
    if reporting.json:
        write(as_json({"models": models, "also_cached": others}))
        return
    rows = [HEADINGS, *map(table_row, models)]
    wide = table(rows, left=len(HEADINGS))
    fits = max(map(len, wide.splitlines())) <= shutil.get_terminal_size().columns
    write(wide if fits or not sys.stdout.isatty() else narrow_table(rows))
    if others:
        write("\n" + table([OTHER_HEADINGS, *map(other_row, others)], left=len(OTHER_HEADINGS)))


def narrow_table(rows: list[list[str]]) -> str:
    """Lay out the aliases for a narrow terminal, with the source and the licence under each row."""
    heading, *lines = table([row[:-2] for row in rows], left=len(HEADINGS)).splitlines(keepends=True)
    details = [f"    {source}\n    {licence}\n" for *_, licence, source in rows[1:]]
    return heading + "".join(line + detail for line, detail in zip(lines, details, strict=True))


def table_row(model: dict[str, Any]) -> list[str]:
    cached = (["yes"] if model["cached"] else []) + model["cached_variants"]
    size = format_bytes(model["bytes"])
    return [model["alias"], model["kind"], size, ", ".join(cached) or "no", model["licence"], model["source"]]


def other_row(model: dict[str, Any]) -> list[str]:
    """Make the row of a cached model that has no alias. The name comes last, since it may be long."""
    cached = ", ".join((["yes"] if model["cached"] else []) + model["cached_variants"])
    name = model["model"] + (f" --revision {model['revision']}" if model["revision"] else "")
    return [model["kind"], format_bytes(model["bytes"]), cached or ("-" if model["cached"] is None else "partly"), name]
