"""What MkDocs needs beyond its settings: the notebooks, and a tidy, complete API reference."""

import re
from pathlib import Path

import griffe
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
PUBLIC = ["qhtjax", "qhtjax.plot", "qhtjax.scenarios", "qhtjax.operators"]


class Reference(griffe.Extension):
    def on_instance(self, *, obj, **_):
        """Show `>>>` examples as code. Markdown would take them for quotations."""
        if obj.docstring:
            fenced = r"```pycon\n\g<0>\n```"
            obj.docstring.value = re.sub(r"(?m)^>>> .*(\n.+)*", fenced, obj.docstring.value)

    def on_class_members(self, *, cls, **_):
        """Leave out the fields that the constructor or the docstring lists already."""
        arguments = cls["__init__"].parameters if "__init__" in cls.members else ()
        heads = re.findall(r"(?m)^    ([\w, ]+):", cls.docstring.value if cls.docstring else "")
        for name, field in list(cls.attributes.items()):
            listed = field.value is None and name in ", ".join(heads).split(", ")
            if not field.docstring and (name in arguments or listed):
                del cls.members[name]

    def on_package(self, *, pkg, **_):
        """Where a function has the name of its module, show the function, as Python does."""
        for module in (pkg["plot"], pkg["scenarios"]):
            found = {name: module[name] for name in module.exports}
            found = {n: x.final_target if x.is_alias else x[n] for n, x in found.items()}
            for name, function in found.items():
                module.members[name] = griffe.Alias(name, function, parent=module)


def on_files(files, config):
    """Offer the notebooks, which lie outside docs/, as downloads, and add the style sheet."""
    files.append(File.generated(config, "site.css", abs_src_path=str(ROOT / ".ci/site.css")))
    for path in sorted(ROOT.glob("notebooks/*.ipynb")):
        files.append(File.generated(config, f"notebooks/{path.name}", abs_src_path=str(path)))


def on_page_markdown(markdown, **_):
    return markdown.replace("](../notebooks/", "](notebooks/")


def on_page_content(html, **_):
    """Open each module of the reference with links to all its names."""

    def with_links(heading):
        names = re.findall(rf'<h3 id="({re.escape(heading[1])}\.(\w+))"', html)
        links = ", ".join(f'<a href="#{anchor}">{name}</a>' for anchor, name in names)
        return f"{heading[0]}<p>{links}</p>"

    return re.sub(r"<h2 [^>]*><code>(qhtjax[\w.]*)</code>.*?</h2>", with_links, html)


def on_post_build(config):
    """Fail if the reference lacks a public name."""
    page = Path(config.site_dir, "api.html").read_text("utf-8")
    source = config.plugins["mkdocstrings"].get_handler("python")
    for path in PUBLIC:
        module = source.collect(path, source.get_options({}))
        names = module.exports or [n for n, member in module.members.items() if member.is_public]
        shown = re.findall(rf'id="{path}\.(\w+)"', page)
        if missing := [n for n in names if n not in shown and f"{path}.{n}" not in PUBLIC]:
            raise PluginError(f"docs/api.md lacks these names of {path}: {missing}")
