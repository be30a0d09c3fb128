"""The schema of a pydantic class, with what pydantic demands of a value and leaves out of it."""

import re
from typing import Any

from jaxllama.errors import SettingError

_INTEGER = "-?(?:0|[1-9][0-9]{0,17})"
_DECIMAL = rf"{_INTEGER}(?:\.[0-9]+)?"
_KEYS = {"int": _INTEGER, "float": _DECIMAL, "decimal": _DECIMAL, "bool": "true|false"}
_MAX_PLACES = 6  # llguidance divides in 32 bits


def class_schema(cls: Any) -> Any:
    try:
        if cls.model_json_schema.__module__ == "pydantic.main":  # and so not overridden
            return cls.model_json_schema(schema_generator=_generator())
        return cls.model_json_schema()
    except Exception as e:  # pydantic's own, for a field that JSON cannot hold
        cause = str(e).partition("\n")[0]
        raise SettingError(f"The class has no JSON schema ({cause}). Change it.") from None


def _generator() -> type:
    from pydantic.json_schema import GenerateJsonSchema

    class Generator(GenerateJsonSchema):
        def decimal_schema(self, schema: Any) -> dict[str, Any]:
            number = super().decimal_schema(schema).get("anyOf", [{"type": "number"}])[0]
            digits, places = schema.get("max_digits"), schema.get("decimal_places")
            if digits is not None:
                places = digits // 2 if places is None else places
                limit = 10 ** (digits - places)
                number["allOf"] = [{"exclusiveMinimum": -limit, "exclusiveMaximum": limit}]
            if places is not None:
                number.setdefault("multipleOf", 1 / 10 ** min(places, _MAX_PLACES))
            if len(number) > 1:  # a string would escape the limits
                return number
            return {"anyOf": [number, {"type": "string", "pattern": f"^{_DECIMAL}$"}]}

        def datetime_schema(self, schema: Any) -> dict[str, Any]:
            found = super().datetime_schema(schema)
            is_naive = schema.get("tz_constraint") == "naive"
            return found | {"format": "date-time-local"} if is_naive else found

        def dict_schema(self, schema: Any) -> dict[str, Any]:
            found, keys = super().dict_schema(schema), schema.get("keys_schema", {})
            if keys.get("type") in _KEYS:
                found["propertyNames"] = {"pattern": f"^(?:{_KEYS[keys['type']]})$"}
            elif values := self.resolve_ref_schema(found.get("propertyNames", {})).get("enum"):
                found["propertyNames"] = {"enum": list(map(str, values))}  # an IntEnum's too
            return found

        def tagged_union_schema(self, schema: Any) -> dict[str, Any]:
            # The tag or a function chooses the class, however many the value would fit.
            found = super().tagged_union_schema(schema)
            return {"anyOf" if key == "oneOf" else key: value for key, value in found.items()}

        def url_schema(self, schema: Any) -> dict[str, Any]:
            found = super().url_schema(schema)
            if schemes := schema.get("allowed_schemes"):
                found["pattern"] = f"^(?:{'|'.join(map(re.escape, schemes))})://"
            return found

    return Generator
