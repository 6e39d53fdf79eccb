"""Rewrite the generated parts of reference.md from the source: python docs/update_reference.py"""

import ast
import re
import textwrap
from collections import defaultdict
from dataclasses import fields
from pathlib import Path

import refgraft
from refgraft.cli import app

PAGE = Path(__file__).with_name("reference.md")
COMMANDS = [name for name in app if not name.startswith("-")]
# Several commands share the fields of `Settings`, and refuse those that are only for another.
ONLY_FOR = {
    "--" + field.name.replace("_", "-"): field.metadata.get("only_for")
    for field in fields(refgraft.Settings)
}


def flags():
    """Each flag's descriptions, with the commands that describe it in that way."""
    described = defaultdict(lambda: defaultdict(list))
    for command in COMMANDS:
        for argument in app[command].assemble_argument_collection(parse_docstring=True):
            is_flag = argument.show and argument.name.startswith("--")
            if is_flag and command in (ONLY_FOR.get(argument.name) or COMMANDS):
                described[argument.name][description_of(argument)].append(command)
    return dict(sorted(described.items()))


def description_of(argument):
    sentences = [" ".join(argument.parameter.help.split())]
    if aliases := argument.parameter.alias:
        sentences.append(f"Also {quoted(aliases)}.")
    if choices := argument.get_choices():
        sentences.append(f"One of {quoted(choices)}.")
    default = argument.field_info.default
    if not argument.required and default is not False and default not in (None, (), ""):
        sentences.append(
            f"Default: {quoted(default if isinstance(default, tuple) else [default])}."
        )
    return " ".join(sentences).replace("|", r"\|")


def quoted(values):
    return ", ".join(f"`{value}`" for value in values)


def flag_table():
    rows = ["| Flag | Commands, and what it does |", "|---|---|"]
    for flag, descriptions in flags().items():
        parts = (f"*{', '.join(commands)}*: {text}" for text, commands in descriptions.items())
        rows.append(f"| `{flag}` | {'<br>'.join(parts)} |")
    return "\n".join(rows)


def warning_codes():
    codes = set()
    for path in Path(refgraft.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            match node:
                case ast.Call(func=ast.Name("RunWarning"), args=[ast.Constant(code), *_]):
                    codes.add(code)
    return sorted(codes)


def updated(page):
    parts = {"codes": textwrap.fill(quoted(warning_codes()) + ".", 110), "flags": flag_table()}
    return re.sub(
        r"(<!-- (\w+): written by .*? -->).*?(<!-- end of \2 -->)",
        lambda part: f"{part[1]}\n\n{parts[part[2]]}\n\n{part[3]}",
        page,
        flags=re.S,
    )


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text("utf-8")), "utf-8")
