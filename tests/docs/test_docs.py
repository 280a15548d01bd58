"""Checks that the example config is valid and complete, and that the manual's links resolve."""

import re
import tomllib
from pathlib import Path

from pydantic import BaseModel

from memoryd.core.config import Settings

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_example_config_shows_every_setting_with_a_valid_value():
    example = (ROOT / "config/config.toml").read_text()
    example_settings = tomllib.loads(re.sub(r"^# (\w+ = |\[)", r"\1", example, flags=re.MULTILINE))
    for name, value in Settings(**example_settings):
        assert name in example_settings
        if isinstance(value, BaseModel):
            assert set(example_settings[name]) == set(type(value).model_fields)


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.+)", page.read_text(), flags=re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_resolve_to_files_and_headings():
    broken_links = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(f"{page.name}: {path}#{anchor}")
    assert broken_links == []


def test_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []
