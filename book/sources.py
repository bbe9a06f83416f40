"""A Sphinx extension: each source file that the book refers to gets a highlighted page.

Links to such a file lead to its page, each listing links to its lines and to its entries in the API
reference, and the page and those entries link to each other.
"""

import html
import inspect
import pkgutil
import re
from collections import defaultdict
from pathlib import Path

from docutils import nodes
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_for_filename
from sphinx.addnodes import download_reference

from minitrain.course.tree import find_definition

ROOT = Path(__file__).parents[1].resolve()
API = "book/api"
LISTING = re.compile(r"# (\S+\.py)\n")
DEFINITION = re.compile(r"(?m)^(?:def|class) (\w+)")


def page_of(path):
    return f"source/{path}"


def locate(name):
    """Return the file and the line at which a dotted name is defined, or None."""
    try:
        found = inspect.unwrap(pkgutil.resolve_name(name))
        file, line = Path(inspect.getsourcefile(found)).resolve(), inspect.getsourcelines(found)[1]
        return file.relative_to(ROOT).as_posix(), max(line, 1)
    except (AttributeError, OSError, TypeError, ValueError):  # a field, or a property
        return None


def link_to_source(domain, info):
    """Give `sphinx.ext.linkcode` the address of an entry's source."""
    place = locate(f"{info['module']}.{info['fullname']}")
    return place and f"../{page_of(place[0])}.html#line-{place[1]}"


def api_entries(app):
    """Return, for each file, the anchors of its functions and classes by their names."""
    entries = defaultdict(dict)
    for name, entry in app.env.domains["py"].objects.items():
        if entry.objtype in ("class", "exception", "function") and (place := locate(name)):
            entries[place[0]][name.rpartition(".")[2]] = entry.node_id
    return entries


def link_files(app, doctree):
    """MyST offers any file that is not a page as a download."""
    for node in list(doctree.findall(download_reference)):
        path, _ = app.env.relfn2path(node["reftarget"].partition("#")[0], app.env.docname)
        if (ROOT / path).is_file() and Path(path).suffix != ".png":
            node.replace_self(_link(app, app.env.docname, path, *node.children))


def link_listings(app, doctree, docname):
    for block in list(doctree.findall(nodes.literal_block)):
        if not (heading := LISTING.match(block.astext())) or not (ROOT / heading[1]).is_file():
            continue
        path, names = heading[1], DEFINITION.findall(block.astext())
        source = (ROOT / path).read_text(encoding="utf-8")
        link = _link(app, docname, path, nodes.Text(path))
        if names and (line := _line_of(source, names[0])):
            link["refuri"] += f"#line-{line}"
        note = nodes.paragraph("", "Source: ", link, classes=["listing-links"])
        for name in (name for name in names if name in app.api_entries[path]):
            address = f"{app.builder.get_relative_uri(docname, API)}#{app.api_entries[path][name]}"
            note += [nodes.Text(" · API: "), nodes.reference("", name, refuri=address)]
        block.parent.insert(block.parent.index(block) + 1, note)


def _line_of(source, name):
    """A listing may show a method without its class."""
    if node := find_definition(source, name):
        return node.lineno
    found = re.search(rf"def {name}\(", source)
    return found and source.count("\n", 0, found.start()) + 1


def _link(app, docname, path, *content):
    app.source_files.add(path)
    address = app.builder.get_relative_uri(docname, page_of(path))
    return nodes.reference("", "", *content, refuri=address, internal=True)


def source_pages(app):
    formatter = HtmlFormatter(linespans="line")
    in_the_api = {place[0] for name in app.env.domains["py"].objects if (place := locate(name))}
    for path in sorted(app.source_files | in_the_api):
        code = (ROOT / path).read_text(encoding="utf-8")
        api = app.builder.get_relative_uri(page_of(path), API)
        links = [f'<a href="{api}#{to}">{name}</a>' for name, to in app.api_entries[path].items()]
        lexer = get_lexer_for_filename(path if "." in Path(path).name else f"{path}.txt")
        body = f"<h1>{html.escape(path)}</h1>"
        body += f"<p>In the API reference: {', '.join(links)}</p>" * bool(links)
        body += f'<div class="highlight-python">{highlight(code, lexer, formatter)}</div>'
        yield page_of(path), {"title": path, "body": body}, "page.html"


def setup(app):
    app.source_files = set()  # a page that is not read again keeps those of the last build
    app.config.linkcode_resolve = link_to_source
    app.connect("doctree-read", link_files, priority=100)  # before the downloads are collected
    app.connect("env-updated", lambda app, _: setattr(app, "api_entries", api_entries(app)))
    app.connect("doctree-resolved", link_listings)
    app.connect("html-collect-pages", source_pages)
