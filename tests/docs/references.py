"""The manual's reference tables. `python -m tests.docs.references` writes them into the pages."""

import re
import textwrap
from collections import defaultdict

import duckdb
import pyarrow as pa

from numscope.config.options import declared_options, options_with_defaults
from numscope.config.settings import AlertRules, Settings
from numscope.display.glossary import TERMS
from numscope.formats import PRESETS, RECIPES
from numscope.formats.options import OPTIONS
from numscope.schema.tables import TABLES
from numscope.simulation.adaptive.controller import Options
from numscope.store import parts
from tests.docs import pages

GENERATED = re.compile(r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(heading, rows):
    lines = [" | ".join(["", *map(str, row), ""]).strip() for row in [heading, *rows]]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])


def code(names, between=" "):
    return between.join(f"`{name}`" for name in names)


def keys(record):
    def default(value):
        if isinstance(value, bool | str):
            return f"`{value}`"
        return f"{value:g}" if isinstance(value, int | float) else ""

    options = options_with_defaults([record]).items()
    rows = [(f"`{name}`", default(value), option.meaning) for name, (option, value) in options]
    return table(["Key", "Default", "Meaning"], rows)


def settings():
    rows = [(f"`{name}`", option.meaning) for name, option in declared_options(Settings).items()]
    return table(["Key", "Meaning"], rows)


def recipes():
    alike = defaultdict(list)
    for recipe in RECIPES.values():
        shared = f"{recipe.block} × {recipe.block}" if recipe.square else recipe.block
        scale = f"A power of two for each {shared}" if recipe.pow2 or recipe.scaling == "mx" else ""
        scale = "None" if recipe.scaling == "none" else scale or f"One for each {shared}"
        alike[f"`{recipe.scaling}`", scale].append(recipe)
    rows = [
        (code(r.name for r in own), ", ".join(r.element.name.upper() for r in own), *scaling)
        for scaling, own in alike.items()
    ]
    return table(["Recipes", "Their elements", "Scaling", "Scale"], rows)


def recipe_options():
    rows = [(f"`{o.key}`", ", ".join(o.scalings), o.allowed, o.meaning) for o in OPTIONS]
    return table(["Option", "For scalings", "Values", "Meaning"], rows)


def presets():
    rows = []
    for preset in PRESETS.values():
        fprop, dgrad, wgrad = preset.gemms
        added = wgrad.right.name.removeprefix(fprop.left.name)
        texts = preset.name, fprop.left.name, fprop.right.name, dgrad.left.name, added
        rows.append([text and f"`{text}`" for text in texts])
    return table(["Preset", "Inputs", "Weights", "Gradients", "Added in wgrad"], rows)


def tables():
    rows = [(f"[`{t.name}`](#{t.name})", t.meaning, t.key) for t in TABLES.values()]
    return table(["Table", "Holds", "Key"], rows)


def column_table(columns):
    types = duckdb.from_arrow(pa.schema(parts.arrow_fields(columns)).empty_table()).types
    rows = [(f"`{c.name}`", kind, c.meaning) for c, kind in zip(columns, types, strict=True)]
    return table(["Column", "Type", "Meaning"], rows)


def columns():
    """A column is explained where it first stands, and again only if it means something else."""
    text, meanings, owners = [], {}, {}
    for own in TABLES.values():
        text.append(f"### {own.name}")
        if (owner := owners.setdefault(own.columns, own.name)) != own.name:
            text.append(f"The columns of `{owner}`.")
            continue
        new = [c for c in own.columns if c.meaning not in meanings.get(c.name, ())]
        if known := [c.name for c in own.columns if c not in new]:
            text.append(f"As above: {code(known, ', ')}.")
        text += [column_table(new)] if new else []
        for column in new:
            meanings.setdefault(column.name, []).append(column.meaning)
    return "\n\n".join(text)


def stored_columns():
    shown = {column.name for column in TABLES["tensors"].columns}
    return column_table([c for c in (*parts.LOCATORS, *parts.ORIGIN) if c.name not in shown])


def commands():
    declared = pages.commands()
    common = {"--store", "--json"}
    of_analyses = {names[0] for names in pages.options_of(declared["analyze"])}

    def row(name, command):
        hidden = common | (of_analyses if name in ("analyze", "check", "report") else set())
        own = [p for p in command.params if p.opts[0].startswith("-") and p.opts[0] not in hidden]
        summary = " ".join(command.help.partition("\n\n")[0].split()).removesuffix(".")
        return (
            f"`{name}`",
            summary,
            code(p.secondary_opts[0] if p.default is True else p.opts[0] for p in own),
        )

    rows = []
    for name, command in declared.items():
        below = getattr(command, "commands", {}) if name != "analyze" else {}
        rows += [row(name, command), *(row(f"{name} {key}", own) for key, own in below.items())]
    return table(["Command", "Does", "Options"], rows)


def flags(command):
    own = (p for p in pages.commands()[command].params if p.opts[0].startswith("-"))
    shown = (p for p in own if p.opts[0] not in ("--store", "--run", "--json"))
    return table(
        ["Option", "Meaning"], [(f"`{p.opts[0]}`", p.help.removesuffix(".")) for p in shown]
    )


def glossary():
    text = {}
    for term in TERMS.values():
        meaning = textwrap.fill(term.meaning, 105, break_on_hyphens=False)
        text.setdefault(term.topic, [f"## {term.topic}"]).extend([f"### {term.name}", meaning])
    return "\n\n".join(part for topic in text.values() for part in topic)


REFERENCES = {
    "glossary": glossary,
    "settings": settings,
    "alerts": lambda: keys(AlertRules),
    "controller": lambda: keys(Options),
    "recipes": recipes,
    "recipe options": recipe_options,
    "presets": presets,
    "tables": tables,
    "columns": columns,
    "stored columns": stored_columns,
    "commands": commands,
    "cost options": lambda: flags("cost"),
    "plan options": lambda: flags("plan"),
}


def refreshed(page):
    def fill(found):
        return f"{found[1]}{REFERENCES[found[2]]()}\n{found[3]}"

    return GENERATED.sub(fill, pages.text_of(page))


if __name__ == "__main__":
    for name, path in pages.PAGES.items():
        path.write_text(refreshed(name), encoding="utf-8")
