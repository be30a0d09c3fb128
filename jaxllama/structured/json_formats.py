"""The pattern for each `format` that is enforced. Each allows only what common parsers accept."""

from collections.abc import Mapping
from typing import Any

_HEX = "[0-9a-fA-F]"

# RFC 3339. Python has neither a year 0 nor a leap second.
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURS = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = (
    "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
)
_DATE = f"(?:{_YEAR}-(?:{_DAY})|(?:[0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_LOCAL_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?"
_TIME = rf"{_LOCAL_TIME}(?:[zZ]|[+\-]{_CLOCK})"

_BYTE = "(?:[1-9]?[0-9]|1[0-9]{2}|2[0-4][0-9]|25[0-5])"
_IPV4 = rf"{_BYTE}(?:\.{_BYTE}){{3}}"
_LABEL = r"[a-zA-Z0-9](?:[a-zA-Z0-9\-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"(?=.{{1,253}}$){_LABEL}(?:\.{_LABEL})*"
_IDN_LABEL = "(?:[a-zA-Z0-9]-?){0,30}[a-zA-Z0-9]"
# A URL's parser takes a host that ends in a number for an IPv4 address.
_DOMAIN = r"(?:[\w\-]{1,63}\.){0,7}[a-zA-Z][\w\-]{0,62}"
_PORT = "(?:[0-5]?[0-9]{1,4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
_WORD = r"[a-zA-Z0-9!#$%&'*+/=?^_`{|}~\-]+"


def _units(letters: str) -> str:
    """A duration's numbers, for units that follow each other with no gap. They fit a timedelta."""
    runs = (letters[i:j] for i in range(3) for j in range(i + 1, 4))
    each = ("".join(f"[0-9]{{1,{8 if u == 'S' else 6}}}{u}" for u in run) for run in runs)
    return f"(?:{'|'.join(each)})"


def _ipv6() -> str:
    """Eight groups, of which :: stands for one or more, and an IPv4 address for the last two."""
    group = f"{_HEX}{{1,4}}"
    options = [f"(?:{group}:){{6}}(?:{group}:{group}|{_IPV4})"]
    for before in range(8):
        room, endings = 7 - before, [""]
        endings += [f"(?:{group}:){{0,{room - 1}}}{group}"] if room >= 1 else []
        endings += [f"(?:{group}:){{0,{room - 2}}}{_IPV4}"] if room >= 2 else []
        options.append(f"{':'.join([group] * before)}::(?:{'|'.join(endings)})")
    return f"(?:{'|'.join(options)})"


def _ipv4_network() -> str:
    """The bits after the prefix are zero."""
    options = [r"0\.0\.0\.0/0"]
    for length in range(1, 33):
        whole, bits = divmod(length - 1, 8)
        last = _BYTE if bits == 7 else f"(?:{'|'.join(map(str, range(0, 256, 128 >> bits)))})"
        options.append(r"\.".join([*[_BYTE] * whole, last, *["0"] * (3 - whole)]) + f"/{length}")
    return "|".join(options)


def _ipv6_network() -> str:
    """The prefix covers every group that is written before the ::."""
    options = [f"{_ipv6()}/128"]
    for count in range(8):
        lengths = "|".join(map(str, range(16 * count, 129)))
        options.append(f"{':'.join([f'{_HEX}{{1,4}}'] * count)}::/(?:{lengths})")
    return "|".join(options)


def _in_uri(more: str) -> str:
    """One character of a part of a URI, by RFC 3986."""
    return rf"(?:[a-zA-Z0-9._~!$&'()*+,;=\-{more}]|%{_HEX}{{2}})"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(digit: str) -> str:
    return f"(?:{digit}{{4}})*(?:{digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


def _regex(levels: int) -> str:
    """The common syntax of regexes, with groups nested to this depth."""
    escape = r"\\[dDwWsSnrt!-/:-@\[-`{-~]"
    in_class = rf"(?:a-[fz]|A-[FZ]|[01]-9|[\w !-%'-,./:-@{{}}]|{escape})"
    atoms = [r"[^\\\[\](){}|*+?^$]", escape, rf"\[\^?{in_class}+-?\]"]
    atoms += [rf"\((?:\?:)?{_regex(levels - 1)}\)"] if levels else []
    count = r"\{(?:[0-9]{1,3},?|[01],[1-9][0-9]{0,2}|[2-9],[1-9][0-9]{1,2})\}"
    return rf"(?:(?:{'|'.join(atoms)})(?:(?:[*+?]|{count})\??)?|[|^$])*"


_PATH = f"(?:/{_in_uri(':@/')}*)?"
_ENDING = rf"(?:\?{_in_uri(':@/?')}*)?(?:#{_in_uri(':@/?')}*)?"
_HOST = rf"(?:{_DOMAIN}|{_IPV4}|\[{_ipv6()}\])"
_AFTER_SCHEME = f"//(?:{_in_uri(':')}{{1,64}}@)?{_HOST}(?::{_PORT})?{_PATH}"
_MORE_SCHEME = r"[a-z0-9+.\-]{0,31}"
_WITHOUT_HOST = f"(?:/?{_in_uri(':@')}{_in_uri(':@/')}*|//{_PATH})"
# A URL's parser allows file no user or port, and wants a host after ftp, http and ws.
_URI = (
    f"(?:(?:[a-eg-z]|f[a-hj-z]){_MORE_SCHEME}:{_AFTER_SCHEME}|file://(?:{_DOMAIN})?{_PATH}"
    f"|(?:[a-egi-vx-z]|[fhw][a-hj-ru-z]){_MORE_SCHEME}:{_WITHOUT_HOST}){_ENDING}"
)
_RELATIVE = f"(?:{_AFTER_SCHEME}|{_in_uri('@')}+{_PATH}|/{_in_uri(':@')}+{_PATH}|/?){_ENDING}"
_POINTER = "(?:/(?:[^~/]|~[01])*)*"
_NAMES = r"\w+(?:,\w+)*"
_BY_VERSION = {
    "address": (_IPV4, _ipv6()),
    "interface": (
        f"{_IPV4}/(?:[12]?[0-9]|3[0-2])",
        f"{_ipv6()}/(?:[1-9]?[0-9]|1[01][0-9]|12[0-8])",
    ),
    "network": (_ipv4_network(), _ipv6_network()),
}

FORMATS = {
    name: f"^(?:{pattern})$"
    for names, pattern in {
        "date": _DATE,
        "time": _TIME,
        "time-local": _LOCAL_TIME,
        "date-time-local": f"{_DATE}[tT]{_LOCAL_TIME}",
        "whole-seconds": f"{_CLOCK}:[0-5][0-9]",
        "date-time": f"{_DATE}[tT]{_TIME}",
        "duration": f"P(?:{_units('YMD')}(?:T{_units('HMS')})?|T{_units('HMS')}|[0-9]{{1,6}}W)",
        "email idn-email": rf"{_WORD}(?:\.{_WORD})*@(?:{_LABEL}(?:\.{_LABEL})*|\[{_IPV4}\])",
        "hostname host-name": _HOSTNAME,
        "idn-hostname": rf"{_IDN_LABEL}(?:\.{_IDN_LABEL}){{0,3}}",
        "ipv4 ip-address": _IPV4,
        "ipv6": _ipv6(),
        "uri iri": _URI,
        "http-url": f"https?:{_AFTER_SCHEME}{_ENDING}",
        "uri-reference iri-reference": f"{_URI}|{_RELATIVE}",
        "uri-template": rf"(?:[\w.~!$&()*+,;=:@/?#\-]|%{_HEX}{{2}}|\{{[+#./;?&]?{_NAMES}\*?\}})*",
        "uuid": _uuid(),
        "json-pointer": _POINTER,
        "relative-json-pointer": f"(?:0|[1-9][0-9]?)(?:#|{_POINTER})",
        "regex": _regex(2),
        "css-color": f"#(?:{_HEX}{{3}}){{1,2}}|black|white|gray|red|green|blue|yellow",
        # pydantic's and OpenAPI's
        "base64 byte": _base64("[a-zA-Z0-9+/]"),
        "base64url": _base64(r"[\w\-]"),
        "fraction": "-?[0-9]{1,100}(?:/[1-9][0-9]{0,99})?",
        **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
        **{f"ipv4{what}": v4 for what, (v4, _) in _BY_VERSION.items()},
        **{f"ipv6{what}": v6 for what, (_, v6) in _BY_VERSION.items()},
        **{f"ipvany{what}": "|".join(both) for what, both in _BY_VERSION.items()},
    }.items()
    for name in names.split()
}
_IN_DRAFT_3 = {"time": "whole-seconds", "color": "css-color"}


def known_format(schema: Mapping[str, Any], draft: int) -> str | None:
    """The key in `FORMATS` for the schema's `format`, or None if that is only an annotation."""
    name = str(schema["format"])
    if name == "uri" and schema.get("maxLength") == 2083:  # all that marks pydantic's HttpUrl
        return "http-url"
    name = _IN_DRAFT_3.get(name, name) if draft == 3 else name
    return name if name in FORMATS else None
