"""Profiles as TOML. ``docs/targets.md`` describes the format."""

import difflib
import json
import re
import tomllib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, get_origin

import onnx
import onnx_ir as ir

from onnxfit.errors import InputError
from onnxfit.graph.schemas import find_schema, type_string
from onnxfit.targets import profile as known
from onnxfit.targets.migration import from_format_1
from onnxfit.targets.profile import MAIN, NEWEST_OPSET, OLDEST_OPSET, Kernel, Operators, Profile

FORMAT = 2

_TOML_TYPES: dict[object, type] = {str: str, int: int, bool: bool, Sequence: list, Mapping: dict}
_SETTINGS = {
    each.name: _TOML_TYPES[kind]
    for each in fields(Profile)
    if (kind := get_origin(each.type) or each.type) in _TOML_TYPES
}
_KINDS = {str: "text in quotes", int: "a whole number", bool: "true or false"}
_KINDS |= {list: "a list", dict: "a table"}
_BOUNDS, _LISTS = ("since", "until", "min_rank", "max_rank"), ("same_type", "constant")
_GROUPS = {
    "signed": ("int8", "int16", "int32", "int64"),
    "unsigned": ("uint8", "uint16", "uint32", "uint64"),
    "float8": ("float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz"),
}
_ELEMENTS = [known.element_name(type_string(dtype)) or "" for dtype in ir.DataType if dtype]
_COMMON = ["float32", "float16", "bfloat16", "float64", "signed", "unsigned"]
_TYPE_WORDS = dict.fromkeys([*_COMMON, *_GROUPS["signed"], *_GROUPS["unsigned"], *_ELEMENTS])
_TYPE_WORDS |= dict.fromkeys(_GROUPS)


class _Mistake(Exception):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")


def parse_profile(
    text: str,
    origin: str,
    *,
    bases: Callable[[str], Profile | None] = lambda _: None,
    check_operators: bool = True,
) -> Profile:
    """Read a profile. ``origin`` names it in messages, and ``bases`` finds one that it extends.

    Checking operators against their schemas takes time, which the built-in profiles need not spend.
    """
    try:
        document = tomllib.loads(text)
        if _format(document.pop("format", None)) == 1:
            document = from_format_1(document)
        tables: dict[str, Any] = {
            key: document.pop(key) for key in ("operators", "domains") if key in document
        }
        base: Profile | None = Profile("", accepts_unlisted=not tables)
        if (name := document.pop("extends", None)) is not None:
            base = bases(_expect("extends", name, str))
        if base is None:
            raise _Mistake("extends", f"unknown target {name!r}; onnxfit targets lists them")
        operators = {**base.operators, **_operators(tables, check_operators)}
        return _completed(replace(base, **_settings(document, base), operators=operators))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{origin} is not a profile in TOML: {error}") from None
    except _Mistake as mistake:
        raise InputError(f"{origin}: {mistake}") from None


def _format(version: Any) -> int:
    if version is None:
        raise _Mistake("format", f"missing; a profile starts with `format = {FORMAT}`")
    if _count("format", version) > FORMAT:
        raise _Mistake("format", f"{version} is newer than {FORMAT}; upgrade onnxfit")
    return int(version)


def _settings(settings: dict[str, Any], base: Profile) -> dict[str, Any]:
    for key, value in settings.items():
        if key not in _SETTINGS:
            keys = [*_SETTINGS, "extends", "operators", "domains"]
            raise _Mistake(key, _unknown("key", key, keys))
        if isinstance(_expect(key, value, _SETTINGS[key]), list):
            settings[key] = _names(key, value)
        elif isinstance(value, dict):
            given = {name: _expect(f"{key}.{name}", each, str) for name, each in value.items()}
            settings[key] = {**getattr(base, key), **given}
        elif type(value) is int and value:
            _count(key, value)
    if not settings.get("name"):
        raise _Mistake("name", "missing")
    return settings


def _completed(profile: Profile) -> Profile:
    if profile.runner not in ("", *known.RUNNERS):
        raise _Mistake("runner", _unknown("runner", profile.runner, known.RUNNERS))
    for key, choices in (("passes", known.PASSES), ("workarounds", known.WORKAROUNDS)):
        if wrong := [name for name in getattr(profile, key) if name not in choices]:
            raise _Mistake(key, _unknown("name", wrong[0], choices))
    if not re.fullmatch(r"(onnxruntime_\w+)?", profile.plugin):  # It gets imported.
        raise _Mistake("plugin", "expected a package whose name starts with onnxruntime_")
    if profile.runner == "onnxruntime" and not profile.provider:
        raise _Mistake("provider", 'missing; name one, such as "CPUExecutionProvider"')
    # A profile written beside a newer onnx still opens.
    oldest, newest = max(profile.min_opset, OLDEST_OPSET), min(profile.max_opset, NEWEST_OPSET)
    if newest < OLDEST_OPSET:
        raise _Mistake("max_opset", f"onnxfit writes no opset below {OLDEST_OPSET}")
    if oldest > newest:
        raise _Mistake("min_opset", f"is above max_opset, {newest}")
    return replace(profile, min_opset=oldest, max_opset=newest)


def _names(key: str, names: Any) -> tuple[str, ...]:
    return tuple(_expect(key, name, str) for name in _expect(key, names, list))


def _operators(tables: Mapping[str, Any], check: bool) -> Operators:
    sections = {"": ("operators", tables.get("operators", {}))}
    for domain, table in _expect("domains", tables.get("domains", {}), dict).items():
        if domain in ("", "ai.onnx"):
            raise _Mistake(f'domains."{domain}"', "ONNX's own operators go under [operators]")
        sections[domain] = (f'domains."{domain}"', table)
    operators = {}
    for domain, (section, table) in sections.items():
        for op_type, entry in _expect(section, table, dict).items():
            key = f"{section}.{op_type}"
            if op_type in _SETTINGS and not domain:
                raise _Mistake(key, "this is a setting, so it goes above [operators]")
            entries = entry if isinstance(entry, list) else [] if entry is False else [entry]
            operators[domain, op_type] = [_kernel(key, each) for each in entries]
            if check and not domain:
                _check_operator(key, op_type, operators[domain, op_type])
    return operators


def _kernel(key: str, entry: Any) -> Kernel:
    if entry is True:
        return Kernel()
    if isinstance(entry, str):
        return Kernel({MAIN: _types(key, entry)})
    if not isinstance(entry, dict):
        raise _Mistake(key, f'expected true, false, "TYPES", a table or a list, not {entry!r}')
    bounds: dict[str, Any] = {k: _count(f"{key}.{k}", entry.pop(k)) for k in _BOUNDS if k in entry}
    bounds |= {k: _names(f"{key}.{k}", entry.pop(k)) for k in _LISTS if k in entry}
    bounds["values"] = _values(f"{key}.values", entry.pop("values", {}))
    if bounds.get("since", 0) > bounds.get("until", float("inf")):
        raise _Mistake(f"{key}.since", f"is above until, {bounds['until']}")
    if key.startswith("domains") and not all(isinstance(words, str) for words in entry.values()):
        raise _Mistake(key, 'expected types; a domain with dots goes in quotes: [domains."a.b"]')
    types = {
        MAIN if name == "types" else name: _types(f"{key}.{name}", words)
        for name, words in entry.items()
    }
    return Kernel(types, **bounds)


def _values(key: str, table: Any) -> Any:
    for name, choices in _expect(key, table, dict).items():
        is_list = isinstance(choices, list) and all(type(c) in (int, float, str) for c in choices)
        is_range = isinstance(choices, dict) and all(
            end in ("min", "max") and type(limit) in (int, float) for end, limit in choices.items()
        )
        if not is_list and not is_range:
            raise _Mistake(f"{key}.{name}", "expected a list, or a table of min and max")
    return table


def _types(key: str, words: Any) -> frozenset[str]:
    names: list[str] = []
    for word in _expect(key, words, str).replace(",", " ").split():
        if word not in _TYPE_WORDS:
            raise _Mistake(key, _unknown("type", word, _TYPE_WORDS))
        names += _GROUPS.get(word, [word])
    return frozenset(names)


def _check_operator(key: str, op_type: str, kernels: Iterable[Kernel]) -> None:
    if not onnx.defs.has(op_type):
        # It may be a vendor's, or of a newer opset. Only a near miss is taken for a mistake.
        names = {s.name.lower(): s.name for s in onnx.defs.get_all_schemas() if not s.domain}
        if near := difflib.get_close_matches(op_type.lower(), names, 1, 0.85):
            raise _Mistake(key, f"unknown operator; did you mean {names[near[0]]}?")
        return
    # Before ONNX defined an operator, a vendor may have, with type parameters of its own.
    standard = [
        kernel for kernel in kernels if onnx.defs.has(op_type, kernel.until or NEWEST_OPSET)
    ]
    named = {("key", name, name) for kernel in standard for name in kernel.types if name != MAIN}
    for key_name in (*_LISTS, "values"):
        named |= {("name", key_name, n) for kernel in standard for n in getattr(kernel, key_name)}
    opsets = range(1, NEWEST_OPSET + 1) if named else ()
    schemas = [schema for opset in opsets if (schema := find_schema("", op_type, opset))]
    parameters = sorted({slot.parameter for s in schemas for slot in (*s.inputs, *s.outputs)})
    inputs = sorted({slot.name for schema in schemas for slot in schema.inputs})
    attributes = sorted({name for schema in schemas for name in schema.attributes})
    lists = {"same_type": parameters, "constant": inputs, "values": attributes + inputs}
    for what, place, name in sorted(named):
        choices = lists.get(place, ["types", *_BOUNDS, *lists, *parameters])
        if name not in choices:
            raise _Mistake(f"{key}.{place}", _unknown(what, name, choices))


def _expect(key: str, value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise _Mistake(key, f"expected {_KINDS[kind]}, not {value!r}")
    return value


def _count(key: str, value: Any) -> int:
    if _expect(key, value, int) < 1:
        raise _Mistake(key, f"expected 1 or more, not {value}")
    return int(value)


def _unknown(what: str, word: str, choices: Collection[str]) -> str:
    near = difflib.get_close_matches(word.lower(), choices, 1)
    advice = f"did you mean {near[0]}?" if near else f"expected one of {', '.join(choices)}"
    return f"unknown {what} {word!r}; {advice}"


def render_profile(profile: Profile) -> str:
    """Write a profile as ``parse_profile`` reads it."""
    lines = [f"format = {FORMAT}"]
    for key, kind in _SETTINGS.items():
        if (value := getattr(profile, key)) or kind is bool:
            lines.append(f"{key} = {_literal(value)}")
    section = None
    for domain, op_type in sorted(profile.operators):
        if domain != section:
            section = domain
            lines += ["", f"[domains.{_literal(domain)}]" if domain else "[operators]"]
        entries = [_entry(kernel) for kernel in profile.operators[domain, op_type]]
        if len(entries) > 1:
            entries = ["[\n" + "".join(f"  {entry},\n" for entry in entries) + "]"]
        lines.append(f"{_key(op_type)} = {entries[0] if entries else 'false'}")
    return "\n".join(lines) + "\n"


def _entry(kernel: Kernel) -> str:
    plain = Kernel()
    given = {key: getattr(kernel, key) for key in (*_BOUNDS, *_LISTS, "values")}
    pairs = {key: value for key, value in given.items() if value != getattr(plain, key)}
    pairs |= {parameter or "types": type_words(names) for parameter, names in kernel.types.items()}
    return _literal(pairs.get("types", True) if pairs.keys() <= {"types"} else pairs)


def type_words(names: Collection[str]) -> str:
    """Spell element types in their usual order, with whole families by one word."""
    words = set(names)
    for group, members in _GROUPS.items():
        if words.issuperset(members):
            words = words.difference(members) | {group}
    return " ".join(word for word in _TYPE_WORDS if word in words)


def _key(name: str) -> str:
    return name if name.isascii() and name.isidentifier() else _literal(name)


def _literal(value: object) -> str:
    if isinstance(value, Mapping) and value:
        return "{ " + ", ".join(f"{_key(k)} = {_literal(v)}" for k, v in value.items()) + " }"
    # TOML spells these as JSON does, but for its escapes. ASCII survives any shell's redirection.
    text = json.dumps(value, ensure_ascii=False)
    return re.sub(r"[^ -~]", lambda found: f"\\U{ord(found[0]):08x}", text)
