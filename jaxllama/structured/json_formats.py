"""The pattern for each `format` that a schema may name."""

_HEX = "[0-9a-fA-F]"

# RFC 3339. Python has neither a year 0 nor a leap second.
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURS = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = (
    "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
)
_DATE = f"(?:{_YEAR}-(?:{_DAY})|(?:[0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:[zZ]|[+\-]{_CLOCK})"

_BYTE = "(?:[1-9]?[0-9]|1[0-9]{2}|2[0-4][0-9]|25[0-5])"
_IPV4 = rf"{_BYTE}(?:\.{_BYTE}){{3}}"
_LABEL = r"[a-zA-Z0-9](?:[a-zA-Z0-9\-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_WORD = r"[a-zA-Z0-9!#$%&'*+/=?^_`{|}~\-]+"


def _units(letters: str) -> str:
    """A duration's numbers, for units that follow each other with no gap."""
    runs = (letters[i:j] for i in range(3) for j in range(i + 1, 4))
    return "(?:" + "|".join("".join(f"[0-9]+{unit}" for unit in run) for run in runs) + ")"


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


def _uri() -> str:
    """RFC 3986."""

    def one(more: str) -> str:
        return rf"(?:[a-zA-Z0-9._~!$&'()*+,;=\-{more}]|%{_HEX}{{2}})"

    host = rf"(?:\[{_ipv6()}\]|{one('')}*)"
    with_host = f"//(?:{one(':')}*@)?{host}(?::[0-9]*)?(?:/{one(':@/')}*)?"
    path, query = f"/?(?:{one(':@')}{one(':@/')}*)?", f"{one(':@/?')}*"
    return rf"[a-zA-Z][a-zA-Z0-9+.\-]*:(?:{with_host}|{path})(?:\?{query})?(?:#{query})?"


FORMATS = {
    name: f"^(?:{pattern})$"
    for name, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}[tT]{_TIME}",
        "duration": f"P(?:{_units('YMD')}(?:T{_units('HMS')})?|T{_units('HMS')}|[0-9]+W)",
        "email": rf"{_WORD}(?:\.{_WORD})*@(?:{_HOSTNAME}|\[{_IPV4}\])",
        "hostname": _HOSTNAME,
        "ipv4": _IPV4,
        "ipv6": _ipv6(),
        "uri": _uri(),
        "uuid": "-".join(f"{_HEX}{{{count}}}" for count in (8, 4, 4, 4, 12)),
    }.items()
}
