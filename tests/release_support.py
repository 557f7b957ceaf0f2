"""What a program can rely on: the commands with their flags, and the public names with their arguments."""

import dataclasses
import inspect

import typer

import enginecompare
from enginecompare.cli.main import app


def commands():
    root = typer.main.get_command(app)
    return {name: _flags(command) for name, command in {"": root, **root.commands}.items()}


def _flags(command):
    flags = {}
    for parameter in command.params:
        is_argument = parameter.param_type_name == "argument"
        default = getattr(parameter.default, "value", parameter.default)
        flags[f"argument {len(flags)}" if is_argument else parameter.opts[0]] = (
            f"takes a value: {is_argument or not parameter.is_flag}, repeats: {parameter.multiple}, "
            f"required: {parameter.required}, default: {default}, variable: {parameter.envvar}"
        )
    return flags


def _arguments(function):
    """Each with whether it is required, and its position unless it is given by keyword only."""
    return {
        name: [argument.default is argument.empty, None if argument.kind is argument.KEYWORD_ONLY else position]
        for position, (name, argument) in enumerate(inspect.signature(function).parameters.items())
    }


def python_interface():
    """The arguments of each public function, class and method; None for any other name or member."""
    names = {}
    for name in enginecompare.__all__:
        value = getattr(enginecompare, name)
        is_error = inspect.isclass(value) and issubclass(value, Exception)
        names[name] = _arguments(value) if callable(value) and not is_error else None
        if inspect.isclass(value):
            fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
            for member in sorted({*fields, *vars(value)}):
                method = getattr(value, member, None)
                if not member.startswith("_"):
                    names[f"{name}.{member}"] = _arguments(method) if inspect.isfunction(method) else None
            names[f"{name} must override"] = sorted(getattr(value, "__abstractmethods__", ()))
    return names
