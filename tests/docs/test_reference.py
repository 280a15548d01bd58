"""Checks that the generated command and settings references are complete and current."""

import re

import pytest

from memoryd.core.config import Settings
from scripts.generate_reference import ROOT, render_commands, render_pages, render_settings

EXAMPLE_CONFIG = (ROOT / "config/config.toml").read_text()


def test_generated_pages_are_current():
    for path, expected in render_pages().items():
        assert path.read_text() == expected, f"{path.name} is stale: run `make docs`"


def test_command_reference_includes_subcommands_and_their_options():
    section = render_commands().partition("### memoryd space move-chat\n")[2].partition("\n#")[0]
    assert "| `--to SPACE` |" in section


def test_documented_variable_overrides_the_documented_default(monkeypatch):
    row = re.search(r"^\| `daily_token_cap` .* `(\d+)` \| `(\w+)` \|$", render_settings(EXAMPLE_CONFIG), re.M)
    default, variable = row.groups()
    assert Settings().llm.daily_token_cap == int(default)
    monkeypatch.setenv(variable, "7")
    assert Settings().llm.daily_token_cap == 7


def test_setting_without_a_comment_is_rejected():
    example_config = re.sub(r"^# .*\n(?=# scan_depth = )", "", EXAMPLE_CONFIG, flags=re.M)
    with pytest.raises(ValueError, match=r"lore\.scan_depth"):
        render_settings(example_config)
