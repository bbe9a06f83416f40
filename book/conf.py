"""Sphinx settings. The pages stay where GitHub shows them: the repository is the source tree."""

import re
import shutil
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "book"))  # for our own two extensions

project = html_title = "minitrain"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.linkcode", "sphinx_copybutton"]
extensions += ["sliders", "sources"]
root_doc = "README"
include_patterns = [
    "README.md",
    "CHANGELOG.md",
    "chapters/*/README.md",
    "notebooks/*.ipynb",
    "docs/*.md",
    "book/api.rst",
]

nb_execution_mode = "off"  # the outputs are committed
myst_heading_anchors = 3
default_role = "code"
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_typehints = "none"
add_module_names = False

html_theme = "furo"
html_static_path = ["static"]
html_css_files = ["book.css"]
html_js_files = ["book.js"]
html_show_copyright = html_copy_source = False

# Of a console's lines, copy only the commands.
copybutton_prompt_text = "$ "
copybutton_line_continuation_character = "\\"


def add_contents(app, page, source):
    """Give the README a table of contents here, where GitHub will not show its markup."""
    if page != root_doc:
        return
    chapters = sorted(path.parent.name for path in ROOT.glob("chapters/*/README.md"))
    sections = {
        "Chapters": [f"chapters/{name}/README" for name in chapters],
        "Notebooks": [f"notebooks/{name}" for name in chapters],
        "Manual": ["docs/*", "book/api", "CHANGELOG"],
    }
    for caption, pages in sections.items():
        options = [":hidden:", ":glob:", f":caption: {caption}"]
        source[0] += "\n".join(["", "```{toctree}", *options, *pages, "```", ""])


def add_the_fields_terms(app, page, source):
    """Make a search for "FSDP" lead first to the chapter that the glossary names for it."""
    glossary = (ROOT / "docs/glossary.md").read_text(encoding="utf-8")
    rows = [row.split("|") for row in glossary.splitlines() if f"(../{page}.md) |" in row]
    terms = {term.strip() for row in rows for term in re.split("[,;()]", row[2])} - {
        "",
        "\N{EN DASH}",
    }
    if terms:
        index = "\n\n".join(f"```{{index}} ! single: {term}\n```" for term in sorted(terms))
        source[0] = source[0].replace("\n\n", f"\n\n{index}\n\n", 1)  # under the title


def add_front_page(app, error):
    if error is None:
        shutil.copy(app.outdir / "README.html", app.outdir / "index.html")


def setup(app):
    app.connect("source-read", add_contents)
    app.connect("source-read", add_the_fields_terms)
    app.connect("build-finished", add_front_page)
