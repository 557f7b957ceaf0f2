"""Writes the JSON Schema of a protocol, and the reference pages, from the code that they describe.

python tools/write_reference.py
"""

import json
from pathlib import Path

import typer
from stored_formats import field_tables, one_line

from enginecompare.base.jsonio import json_bytes
from enginecompare.cli.main import app
from enginecompare.protocol.model import Protocol, editor_schema
from enginecompare.runs.settings import Settings

DOCS = Path(__file__).parent.parent / "docs"
MADE_BY = "<!-- Written by tools/write_reference.py. -->"

PROTOCOL_HEAD = """
A protocol is a folder with a `protocol.toml`. `ec init` writes one, with [the JSON Schema](protocol.schema.json)
beside it for editors. A *count* is a whole number, or a string such as `"8k"` for 8,192. *Material* (templates, task
files, launch files) is looked for in the protocol's folder, then in those it extends, then among the built-in
`stage0/` and `repro/`.

The first step that uses a protocol freezes it: `FROZEN.json` hashes it and its material. After that, a change is
refused until `ec freeze DIR --amend REASON` records it, and makes stale only the measurements that read what changed.

## Formats

Write `format = 2`. A protocol of format 1 keeps its hash and its meaning, also in what a protocol of format 2 inherits
from it. It has the same keys, and these defaults: `rounds` and `warmup` of Block T are off; a panel has
`resample = true`; generated text has `stop_early = false`; and Block L has `greedy = false`, the gate `errors` and the
full sizes of `analysis`. It cannot extend a protocol of format 2.
"""
SETTINGS_HEAD = """
Settings belong to a machine and are never hashed. A flag beats a variable (`EC_CACHE_DIR`, `EC_DATA_DIR`, `EC_PORT`,
`EC_API_KEY_FILE`), which beats `ec.toml` in the current folder, then in the protocol's and in those it extends, then in
the user's configuration folder. A relative path starts from the file that holds it.
"""
COMMANDS_HEAD = """
Progress and logs go to standard error. `--debug` shows the traceback of an error, and `ec --install-completion` sets up
the shell's completion.

| Exit status | Meaning |
|--:|---|
| 0 | Done |
| 1 | A check, a gate or a request failed |
| 2 | Bad input or usage |
| 3 | The machine or an engine failed |
| 4 | A gate was inconclusive, a search has run out of time, or `ec verify --strict` has reservations |
| 130 | Interrupted |
"""


def type_of(schema):
    if name := schema.get("$ref", "").rpartition("/")[2]:
        return f"[{name}](#{name.lower()})"
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return " or ".join(type_of(option) for option in options if option.get("type") != "null")
    if values := schema.get("enum") or ("const" in schema and [schema["const"]]):
        return ", ".join(f"`{json.dumps(value)}`" for value in values)
    if schema.get("type") == "array":
        return f"list of {type_of(schema['items'])}"
    if schema.get("type") == "object":
        inner = next(iter(schema.get("patternProperties", {}).values()), schema.get("additionalProperties"))
        return f"table of {type_of(inner)}" if isinstance(inner, dict) else "table"
    return "count" if isinstance(schema["type"], list) else schema["type"]


def key_table(schema):
    lines = ["| Key | Type | Default | Meaning |", "|---|---|---|---|"]
    for key, field in schema["properties"].items():
        default = field.get("default")
        plain = "" if default in (None, "", []) or isinstance(default, dict) else f"`{json.dumps(default)}`"
        shown = "required" if key in schema.get("required", ()) else plain
        lines.append(f"| `{key}` | {type_of(field)} | {shown} | {one_line(field.get('description', ''))} |")
    return "\n".join(lines)


def in_order_of_use(schema, definitions):
    for name in dict.fromkeys(
        part.partition('"')[0] for part in json.dumps(schema["properties"]).split("#/$defs/")[1:]
    ):
        yield name
        yield from in_order_of_use(definitions[name], definitions)


def protocol_page():
    schema = Protocol.model_json_schema()
    parts = ["# Protocol reference", MADE_BY, PROTOCOL_HEAD.strip(), "## Top level", key_table(schema)]
    for name in dict.fromkeys(in_order_of_use(schema, schema["$defs"])):
        parts += [f"## {name}", one_line(schema["$defs"][name]["description"]), key_table(schema["$defs"][name])]
    return "\n\n".join([*parts, "## ec.toml", SETTINGS_HEAD.strip(), key_table(Settings.model_json_schema())]) + "\n"


def commands_page():
    commands = typer.main.get_command(app).commands
    users = {}
    for name, command in commands.items():
        for parameter in command.params:
            spelt = parameter.metavar if parameter.param_type_name == "argument" else parameter.opts[0]
            if parameter.param_type_name == "option" and not parameter.is_flag:
                spelt += f" {parameter.metavar}"
            users.setdefault((one_line(f"`{spelt}`"), one_line(parameter.help or "")), []).append(name)
    shared = {flag: names for flag, names in users.items() if len(names) > 3}
    parts = ["# Command reference", MADE_BY, COMMANDS_HEAD.strip(), "## Shared flags"]
    parts.append(
        "\n".join(["| Flag | Meaning |", "|---|---|", *(f"| {flag} | {meaning} |" for flag, meaning in shared)])
    )
    for name, command in commands.items():
        rows = [
            f"| {flag} | {meaning} |"
            for (flag, meaning), names in users.items()
            if name in names and (flag, meaning) not in shared
        ]
        also = ", ".join(f"`{flag.strip('`').split()[0]}`" for (flag, _), names in shared.items() if name in names)
        parts += [f"## ec {name}", one_line(command.help)]
        if rows:
            parts.append("\n".join(["| Flag | Meaning |", "|---|---|", *rows]))
        parts.append(f"Also {also}.")
    return "\n\n".join(parts) + "\n"


def formats_page():
    """Its opening is written in the page itself."""
    opening = (DOCS / "formats.md").read_text().partition(MADE_BY)[0]
    return f"{opening}{MADE_BY}\n\n{field_tables()}\n"


def reference_files():
    return {
        "protocol.schema.json": json_bytes(editor_schema()).decode(),
        "protocol.md": protocol_page(),
        "commands.md": commands_page(),
        "formats.md": formats_page(),
    }


if __name__ == "__main__":
    for name, text in reference_files().items():
        (DOCS / name).write_text(text)
