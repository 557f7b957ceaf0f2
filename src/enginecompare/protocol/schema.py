"""The JSON Schema of protocol.toml, for editors."""

from pydantic.json_schema import JsonSchemaValue

from enginecompare.protocol.model import Protocol


def editor_schema() -> JsonSchemaValue:
    """No key is required: a file may extend another, or an entry be `like` another, and inherit it."""
    schema = Protocol.model_json_schema()
    for table in (schema, *schema["$defs"].values()):
        table.pop("required", None)
    for source in schema["properties"]["sources"]["patternProperties"].values():
        source["anyOf"] = source.pop("oneOf")
        del source["discriminator"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
