"""A Sphinx extension: the field's terms find their pages, and each hit has an excerpt.

Sphinx would fetch each hit's page for its excerpt, which a browser forbids where the site is opened
from a folder. So we write the pages' text into a script, and `static/search.js` picks from that.
"""

import json
import posixpath
import re
from pathlib import Path

from docutils import nodes
from sphinx import addnodes

GLOSSARY = Path(__file__).parents[1] / "docs/glossary.md"
PASSAGES = (nodes.paragraph, nodes.literal_block, addnodes.desc_signature)


def terms_for(page):
    """Return the field's terms from each row of the glossary whose last column links to `page`."""
    terms = set()
    for row in GLOSSARY.read_text(encoding="utf-8").splitlines():
        if len(cells := row.strip("|").split("|")) != 5:  # prose, or another table
            continue
        _ours, theirs, _pytorch, _deepspeed, links = cells
        for link in re.findall(r"\]\((\S+)\.md\)", links):
            if posixpath.normpath(f"docs/{link}") == page:
                terms.update(term.strip() for term in re.split("[,;()]", theirs))
    return sorted(terms - {"", "\N{EN DASH}"})


def add_the_fields_terms(app, doctree):
    """Make a search for "FSDP" lead first to the page that the glossary names for it."""
    app.env.note_dependency(str(GLOSSARY))
    entries = [("single", term, "", "main", None) for term in terms_for(app.env.docname)]
    doctree += addnodes.index(entries=entries)


def anchors_around(node):
    """Return the anchors of the sections and the API entries that the node is in."""
    anchors = []
    while node := node.parent:
        if isinstance(node, nodes.section):
            anchors += node["ids"]
        elif isinstance(node, addnodes.desc):
            anchors += node[0]["ids"]  # its signature's
    return anchors


def text_of(passage):
    """Leave out raw HTML, and the "[source]" of an API entry."""
    parts = (part for part in passage if not isinstance(part, nodes.raw | addnodes.only))
    return " ".join("".join(part.astext() for part in parts).split())


def write_passages(app, error):
    if error is not None:
        return
    pages = {}
    for page in sorted(app.env.found_docs):
        found = app.env.get_doctree(page).findall(lambda node: isinstance(node, PASSAGES))
        passages = ({"text": text_of(node), "anchors": anchors_around(node)} for node in found)
        pages[f"{page}.html"] = [passage for passage in passages if passage["text"]]
    script = f"const PASSAGES = {json.dumps(pages)};\n"
    (app.outdir / "_static/passages.js").write_text(script, encoding="utf-8")


def add_scripts(app, page, *_):
    if page == "search":
        app.add_js_file("passages.js")
        app.add_js_file("search.js")


def setup(app):
    app.config.html_show_search_summary = False
    app.connect("doctree-read", add_the_fields_terms)
    app.connect("html-page-context", add_scripts)
    app.connect("build-finished", write_passages)
