"""Listing a command's options under headings, in its help and its man page."""

from collections.abc import Sequence
from typing import Any

import click

from jiuzhang_cli.declared import Declared, options_of

PLAIN_HEADING = "Options"


class Flag(click.Option):
    """An option that knows which class declares it."""

    def __init__(self, names: Sequence[str], *, declaration: type[Declared], **settings: Any) -> None:
        super().__init__(names, **settings)
        self.declaration = declaration

    @property
    def heading(self) -> str:
        """A class's heading covers the fields that it has, and not those that a subclass adds."""
        for base in self.declaration.__mro__:
            if issubclass(base, Declared) and "heading" in vars(base) and self.name in options_of(base):
                return base.heading or PLAIN_HEADING
        return PLAIN_HEADING


class CommandWithHeadings(click.Command):
    """For a command whose own options would be lost among those that it shares with others."""

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, entries in options_by_heading(self, context).items():
            with formatter.section(heading):
                formatter.write_dl(list(entries.items()), col_max=24)


def options_by_heading(command: click.Command, context: click.Context) -> dict[str, dict[str, str]]:
    """Each option's spelling and its help. The command's own come first."""
    sections: dict[str, dict[str, str]] = {PLAIN_HEADING: {}}
    for option in command.get_params(context):
        if isinstance(option, click.Option) and (record := option.get_help_record(context)):
            heading = option.heading if isinstance(option, Flag) else PLAIN_HEADING
            spelling, text = record
            sections.setdefault(heading, {})[spelling] = text
    return sections
