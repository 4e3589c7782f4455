"""What a declaration says about its options."""

from dataclasses import dataclass
from pathlib import Path

import pytest

from jiuzhang_cli import ImageRequest, TextRequest
from jiuzhang_cli.declared import Declared, option, options_of


def test_a_help_label_does_not_decide_what_names_a_file():
    @dataclass(frozen=True, kw_only=True)
    class Example(Declared):
        folder: Path | None = option("", "FOLDER")
        pictures: tuple[Path, ...] = option("", "PICTURE", default=())
        adapter: str | None = option("", "NAME|FILE", names_files=True)
        kind: str | None = option("", "FILETYPE")

    assert [name for name, rules in options_of(Example).items() if not rules.names_files] == ["kind"]


@pytest.mark.parametrize("request_type", [TextRequest, ImageRequest])
def test_an_option_whose_help_offers_a_file_says_that_it_names_one(request_type):
    """Otherwise the server would let a client set it."""
    offering = [rules for rules in options_of(request_type).values() if "FILE" in (rules.metavar or "")]
    assert offering and [rules.name for rules in offering if not rules.names_files] == []
