"""The base of every stored record, and of the formats that whole files have."""

import ast
import inspect
import math
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict
from typing_extensions import Self

from enginecompare.base.earlier import upgraded
from enginecompare.base.errors import InputError
from enginecompare.base.jsonio import expecting_layout, read_object

Number = Annotated[int | float, BeforeValidator(lambda value: math.nan if value is None else value)]
"""A count stays whole, and an undefined figure, which is stored as null, is NaN."""


def field_meanings(kind: type[BaseModel]) -> dict[str, str]:
    """The docstring under each field. pydantic could read them, but at a cost to every command's start."""
    texts = {}
    for base in reversed(kind.__mro__[: kind.__mro__.index(BaseModel)]):
        [definition] = ast.parse(inspect.getsource(base)).body
        assert isinstance(definition, ast.ClassDef)
        for pair in pairwise(definition.body):
            match pair:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    texts[name] = inspect.cleandoc(text)
    return texts


class Stored(BaseModel):
    """A part of a stored file. A field that was never set is not written, and one that a later ec added is kept."""

    model_config = ConfigDict(extra="allow", defer_build=True, populate_by_name=True, protected_namespaces=())

    def as_json(self) -> dict[str, object]:
        return self.model_dump(by_alias=True, exclude_unset=True)

    def unset(self, *names: str) -> None:
        """Make optional fields absent again."""
        for name in names:
            setattr(self, name, None)
            self.model_fields_set.discard(name)


class Format(Stored):
    """A whole file, which names its format and that format's version under `schema`."""

    format_name: ClassVar[str]
    format_version: ClassVar[int] = 1
    written_last: ClassVar[tuple[str, ...]] = ()
    """Fields of a base class that a file has after those of the subclass."""

    @classmethod
    def schema_label(cls) -> str:
        return f"engine-compare.{cls.format_name}/{cls.format_version}"

    @classmethod
    def parse(cls, document: Mapping[str, object], where: object, *, needs_schema: bool = True) -> Self:
        stated, wanted = document.get("schema"), cls.schema_label()
        if stated != wanted and (needs_schema or stated is not None):
            is_later = str(stated).partition("/")[0] == wanted.partition("/")[0]
            advice = " It was written by a later ec: upgrade to read it." if is_later else ""
            raise InputError(f"{where} has schema {stated}, not {wanted}.{advice}")
        with expecting_layout(where, f"a {cls.format_name} record"):
            return cls.model_validate({key: value for key, value in upgraded(document).items() if key != "schema"})

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(read_object(path), path)

    def as_json(self) -> dict[str, object]:
        body = super().as_json()
        ending = {name: body.pop(name) for name in self.written_last if name in body}
        return {"schema": self.schema_label(), **body, **ending}
