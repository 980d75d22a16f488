"""What users may rely on: all that the code offers and the manual documents. Run it to list that.

A line is a subject and its items. What a caller must give is part of the subject, so that a new
required argument counts as a change, and a new optional one as an addition.
"""

import dataclasses
import inspect
import re
import tempfile
import typing
from collections.abc import Sequence
from pathlib import Path

import numscope
from numscope import analysis, capture, diagnoses
from numscope.analysis.cost import job
from numscope.api.app import create_app
from numscope.config import cards, plan_file
from numscope.config.settings import AlertRules, Section, Settings
from numscope.config.webhooks import Webhook
from numscope.formats import PRESETS, RECIPES, Recipe, Scheme
from numscope.formats.options import OPTIONS
from numscope.formats.recipes import ALIASES
from numscope.formats.roles import ROLES
from numscope.schema.sink import Sink
from numscope.schema.tables import TABLES
from numscope.simulation.adaptive.controller import Options
from numscope.store.layout import FORMAT_VERSION
from numscope.store.read.store import create_store
from tests.cli.tree import command_tree
from tests.docs.pages import PAGES, text_of

LISTING = Path(__file__).with_suffix(".txt")
COMMAND = "python -m tests.public_surface"

# Users pass these on, and look at nothing inside.
OPAQUE = (Recipe, Scheme)
# Users get these from a function, and never make one.
NOT_CONSTRUCTED = (capture.Capture, numscope.NumscopeError)


def spelt(value):
    if isinstance(value, tuple):
        return f"[{','.join(map(spelt, value))}]"
    if isinstance(value, OPAQUE):
        return value.name
    return "{}" if dataclasses.is_dataclass(value) else str(value).replace(" ", "_")


def public(names):
    return [name for name in names if not name.startswith("_")]


def python_names():
    for module in (numscope, capture, analysis, diagnoses):
        yield f"python {module.__name__}", module.__all__
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if callable(value) and value not in NOT_CONSTRUCTED:
                yield from call(path, value)
    # Loading them would load their frameworks.
    yield "python numscope.capture", list(capture._CALLBACKS)


def call(path, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    required, optional = [], []
    for index, p in enumerate(parameters):
        if p.kind is p.VAR_KEYWORD:
            optional.append(f"**{p.name}")
        elif p.default is p.empty:
            required.append(p.name + "=" * (p.kind is p.KEYWORD_ONLY))
        else:
            place = "" if p.kind is p.KEYWORD_ONLY else f"{index + 1}."
            optional.append(f"{place}{p.name}={spelt(p.default)}")
    yield f"python {path}({', '.join(required)})", optional
    if inspect.isclass(function):
        yield from members(f"{path}()", function)
    else:
        result = inspect.signature(function).return_annotation
        if isinstance(result, str):
            result = vars(inspect.getmodule(function)).get(result)
        yield from members(f"{path}()", result)


def members(path, kind):
    """Of our own classes, by the way to them: their names are not public."""
    if arguments := typing.get_args(kind):
        inside = "[]" * (typing.get_origin(kind) in (list, tuple, dict, Sequence))
        for argument in arguments:
            yield from members(path + inside, argument)
    if not inspect.isclass(kind) or not kind.__module__.startswith("numscope.") or kind in OPAQUE:
        return
    if issubclass(kind, str):
        yield f"python {path} is one of", [member.value.replace(" ", "+") for member in kind]
        return
    fields = fields_of(kind)
    # Capture calls a sink's methods; users do not.
    own = {k: v for k, v in inspect.getmembers(kind) if k not in fields and k not in vars(Sink)}
    properties = [name for name in public(own) if isinstance(own[name], property)]
    if fields or properties:
        yield f"python {path} has", [*fields, *properties]
    for name, hint in fields.items():
        yield from members(f"{path}.{name}", hint)
    for name in public(own):
        if inspect.isfunction(own[name]):
            yield from call(f"{path}.{name}", own[name])


def fields_of(kind):
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        return {name: hints[name] for name in public(f.name for f in dataclasses.fields(kind))}
    assigned = re.findall(r"^ +self\.([a-z]\w*)(?:: (.+?))? = ", inspect.getsource(kind), re.M)
    hints = {name: eval(hint, vars(inspect.getmodule(kind))) for name, hint in assigned if hint}
    return {name: hints.get(name) for name, _ in assigned}


def commands():
    for words, command in command_tree().items():
        required, optional = [], []
        for p in command.params:
            if p.param_type_name == "argument":
                (required if p.required else optional).append(p.name.upper())
                continue
            value = "" if p.is_flag else f"={'' if p.default is None else spelt(p.default)}"
            flags = [flag + value for flag in (*p.opts, *p.secondary_opts)]
            (required if p.required else optional).extend(flags)
        yield " ".join(["command numscope", *words, *required]), optional


def routes():
    with tempfile.TemporaryDirectory() as folder:
        schema = create_app(create_store(folder)).openapi()

    def properties(node):
        if "$ref" in node:
            return properties(schema["components"]["schemas"][node["$ref"].rpartition("/")[2]])
        inner = [*node.get("anyOf", ()), *([node["items"]] if "items" in node else [])]
        found = {name: name in node.get("required", ()) for name in node.get("properties", ())}
        return found | {name: needed for each in inner for name, needed in properties(each).items()}

    def body(message):
        return properties(message.get("content", {}).get("application/json", {}).get("schema", {}))

    for path, methods in schema["paths"].items():
        for method, route in methods.items():
            query = [p for p in route.get("parameters", ()) if p["in"] == "query"]
            given = {p["name"]: p["required"] for p in query} | body(route.get("requestBody", {}))
            required = [name for name in given if given[name]]
            subject = f"route {method.upper()} {path}"
            yield " ".join([subject, *required]), [name for name in given if not given[name]]
            status = min(route["responses"])
            yield f"{subject} answers {status}", list(body(route["responses"][status]))


def tables():
    yield "store format", [str(FORMAT_VERSION)]
    for table in TABLES.values():
        kinds = (c.type.__name__ for c in table.columns)
        columns = zip(table.columns, kinds, strict=True)
        yield f"table {table.name}", [f"{column.name}:{kind}" for column, kind in columns]
    yield "roles", ROLES


def keys():
    records = {"config": Settings, "config layers": Section, "config alerts": AlertRules}
    for name, record in (records | {"config webhooks": Webhook, "adaptive": Options}).items():
        defaults = ((field.name, field.default) for field in dataclasses.fields(record))
        yield (
            f"keys of {name}",
            [k if v is dataclasses.MISSING else f"{k}={spelt(v)}" for k, v in defaults],
        )
    yield "keys of plan", plan_file.KEYS
    yield "keys of plan layers", plan_file.RULE.specs
    yield "keys of plan weights", plan_file.WEIGHT_RULE.specs
    yield "keys of card", cards.CARD_FILE.specs
    yield "keys of cost options", next(call("", job.build_job))[1]
    yield "cards", cards.CARDS
    yield "recipes", [*RECIPES, *ALIASES]
    yield "recipe options", [option.key for option in OPTIONS]
    yield "presets", PRESETS
    sources = (p.read_text("utf-8") for p in Path(numscope.__file__).parent.rglob("*.py"))
    yield "environment", sorted(set(re.findall(r'"(NUMSCOPE_[A-Z_]+)"', "".join(sources))))


def surface():
    found = {}
    for part in (python_names, commands, routes, tables, keys):
        for subject, items in part():
            found[subject] = list(dict.fromkeys([*found.get(subject, ()), *map(str, items)]))
    return found


def documented(found):
    """Without the fields of results that the manual never names, and all that lies below them."""
    pages = (text_of(page) for page in PAGES if page != "architecture.md")
    code = re.findall(r"```.*?```|`[^`]+`", "\n".join(pages), re.DOTALL)
    # An analysis is named as the command spells it.
    words = set(re.findall(r"\w+", " ".join(code + [text.replace("-", "_") for text in code])))
    kept = {}
    for subject, items in found.items():
        if subject.startswith("route GET /api/views/") and " answers " in subject:
            continue  # The dashboard alone reads these.
        if subject.startswith("python ") and not words >= set(re.findall(r"\.(\w+)", subject)):
            continue
        if re.search(r" has$| answers \d+$", subject):
            if items := [item for item in items if item in words]:
                kept[subject] = items
        else:
            kept[subject] = items
    return kept


def listed():
    lines = [line for line in LISTING.read_text("utf-8").splitlines() if not line.startswith("#")]
    return {subject: items.split() for subject, _, items in (x.partition(":") for x in lines)}


def lacking(first, second):
    """What the first has and the second has not."""
    found = [subject for subject in first if subject not in second]
    for subject in first.keys() & second.keys():
        found += [f"{subject}: {item}" for item in first[subject] if item not in second[subject]]
    return sorted(found)


if __name__ == "__main__":
    lines = [f"# What users may rely on. Written by `{COMMAND}`."]
    lines += [" ".join([f"{subject}:", *items]) for subject, items in documented(surface()).items()]
    LISTING.write_text("\n".join(lines) + "\n", "utf-8")
