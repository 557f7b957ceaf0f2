"""An array of records against a count and a JSON Schema."""

import json
import re
from typing import Any

from enginecompare.base.errors import InputError, MachineError
from enginecompare.base.jsonio import Json, parse_json
from enginecompare.blocks.long_output.checkers.reply_check import Details, excerpt

_FENCED = re.compile(r"```[A-Za-z]*[ \t]*\r?\n(.*)```", re.DOTALL)


def unfenced(text: str) -> tuple[str, bool]:
    """The trimmed text, out of its fence if all of it is one fenced block; and whether it was."""
    block = _FENCED.fullmatch(text.strip())
    return (block[1].strip(), True) if block and "```" not in block[1] else (text.strip(), False)


def check_json(final_text: str, n: int, schema: Json) -> Details:
    text, fenced = unfenced(final_text)
    result = {"valid": False, "fenced": fenced, "n_expected": n, "n_found": None, "count_ok": False}
    result |= {"records_valid": 0, "ids_ok": None, "skus_unique": None}
    try:
        records = parse_json(text, "The reply")
        json.loads(text, parse_constant=_refuse_constant)
    except InputError as error:
        return result | {"status": "parse_error", "first_error": excerpt(str(error), 200)}
    if not isinstance(records, list):
        return result | {"status": "not_array", "first_error": "The reply is not an array."}

    errors = schema_errors(records, schema)
    fields = schema.get("properties", {})
    flags = {
        "count_ok": len(records) == n,
        "ids_ok": _ids_count_up(records) if "id" in fields else None,
        "skus_unique": _skus_differ(records) if "sku" in fields else None,
    }
    valid = not errors and False not in flags.values()
    counts = {"n_found": len(records), "records_valid": len(records) - len(errors)}
    verdict = {"status": "valid" if valid else "invalid", "valid": valid, "first_error": errors[0] if errors else None}
    return result | flags | counts | verdict


def _refuse_constant(name: str) -> None:
    raise InputError(f"The reply: not valid JSON ({name} is not a JSON number).")


def schema_errors(records: list[Any], schema: Json) -> list[str]:
    """The first error of each record that has one."""
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    kind = validators.validator_for(schema, default=Draft202012Validator)
    try:
        kind.check_schema(schema)
    except SchemaError as error:
        raise MachineError(f"The task's schema is not a valid JSON Schema: {excerpt(error.message)}") from error
    validator = kind(schema, registry=Registry())  # the default registry fetches a $ref from the network
    errors = []
    for number, record in enumerate(records, 1):
        try:
            if problem := next(validator.iter_errors(record), None):
                errors.append(excerpt(f"Record {number}, {problem.json_path}: {problem.message}", 200))
        except (ArithmeticError, ValueError, RecursionError):
            errors.append(f"Record {number} holds a value that is too large to validate.")
        except Unresolvable as error:
            raise MachineError("The task's schema has a $ref that is not inside it, and none is fetched.") from error
    return errors


def _field(record: Any, name: str) -> Any:
    return record.get(name) if isinstance(record, dict) else None


def _ids_count_up(records: list[Any]) -> bool:
    ids = [_field(record, "id") for record in records]
    return all(given == number and given is not True for number, given in enumerate(ids, 1))


def _skus_differ(records: list[Any]) -> bool:
    return len({str(_field(record, "sku")) for record in records}) == len(records)
