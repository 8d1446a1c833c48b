"""Checks that the generated pages are current, and that links between pages resolve."""

import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)$", read_prose(page), flags=re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_generated_pages_are_current():
    pages = runpy.run_path(ROOT / "tools/generate_reference.py")["render_pages"]()
    stale_names = [path.name for path, text in pages.items() if path.read_text(encoding="utf-8") != text]
    assert not stale_names, "Run `python tools/generate_reference.py`."


def test_relative_links_resolve_to_files_and_headings():
    broken_links = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^) ]+)\)", re.sub(r"`[^`\n]*`", "", read_prose(page))):
            relative_path, _, anchor = link.partition("#")
            target = page.parent / relative_path if relative_path else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(f"{page.name}: {link}")
    assert not broken_links


def test_readme_links_to_every_page():
    readme = read_prose(ROOT / "README.md")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name}" not in readme] == []
