"""`jaxllama serve`: the model behind OpenAI's and Anthropic's HTTP interfaces."""

import importlib.util
import os
import socket
import warnings

from absl.flags import FlagValues

from jaxllama.cli import shared_flags
from jaxllama.cli.terminal import report
from jaxllama.distributed import hosts
from jaxllama.errors import Error, SettingError, error_context
from jaxllama.sampling.defaults import Defaults
from jaxllama.sampling.options import Options
from jaxllama.server import listening
from jaxllama.server.listening import ServerLimits
from jaxllama.utils.checks import brief
from jaxllama.utils.files import as_path

KEY_VARIABLE = "JAXLLAMA_API_KEY"
_EXTRA = ("starlette", "uvicorn", "prometheus_client", "pydantic")


def define(flags: FlagValues) -> None:
    add = shared_flags.Definer(flags)
    add.string("host", "127.0.0.1", "The address to listen on. 0.0.0.0 lets other machines in.")
    add.integer("port", 8000, "0 takes any that is free.")
    add.string("api_key", None, f"Clients must send it. {KEY_VARIABLE} keeps it out of `ps`.")
    add.string("model_name", None, "What clients call the model. By default, --model.")
    add.multi_string("adapters", [], "NAME=PATH,... Each PEFT folder is a model of that name.")
    add.multi_string("cors_origins", [], "Web pages that may call it: http://localhost:3000,...")
    add.options(ServerLimits)
    add.options(Options, ["ignore_generation_config"])
    shared_flags.define_model_flags(flags)


def main(flags: FlagValues) -> None:
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        raise Error(f"serve needs {', '.join(missing)}. Install the extra: pip install '.[serve]'")
    api_key = _take_key(flags)
    limits = ServerLimits(**shared_flags.given_options(flags, ServerLimits))
    origins = list(map(listening.checked_origin, _items(flags.cors_origins)))
    name = flags.model_name or flags.model
    adapters = _named_paths(flags.adapters, name)
    shared_flags.join_processes(flags)
    hosts.agree(**{"the names in --adapters": list(adapters)})
    # Before the weights, so that a port in use is found at once.
    listener = _listen(flags, limits, api_key) if hosts.index() == 0 else None
    prepared = shared_flags.prepare_model(flags)
    if prepared.input_processor.tokenizer is None:
        raise SettingError(
            "serve needs a tokenizer, and this model has none. Give --tokenizer_path."
        )
    with hosts.together():
        for adapter, path in adapters.items():
            with error_context(f"--adapters, {adapter}"):
                prepared.check_adapter(path)

    from jaxllama.server import app
    from jaxllama.server.service import OPENAI_SAMPLING, Service

    llm = shared_flags.load_model(prepared)
    for adapter, path in adapters.items():
        with error_context(f"--adapters, {adapter}"):
            llm.load_adapter(path, adapter)
    fallback = OPENAI_SAMPLING | {"ignore_generation_config": flags.ignore_generation_config}
    service = Service(llm, name, fallback, limits)
    if listener is None:
        app.follow(service)
        return
    defaults = Defaults() if flags.ignore_generation_config else prepared.input_processor.defaults
    used = {**OPENAI_SAMPLING, **defaults.options}
    report(f"Sampling by default with {', '.join(f'{k}={brief(v)}' for k, v in used.items())}.")
    for fault in defaults.faults:
        report(f"Some requests will be refused. {defaults.refusal(fault)}")
    where = f"Serving {', '.join(service.names)} at {listening.url(listener)}/v1"
    app.run(service, app.make_app(service, api_key, origins), listener, ready=lambda: report(where))


def _items(values: list[str]) -> list[str]:
    """Of a flag that may have commas, and may be repeated."""
    return [item.strip() for value in values for item in value.split(",") if item.strip()]


def _named_paths(values: list[str], base: str | None) -> dict[str, str]:
    def items(value: str) -> list[str]:
        """A folder's name may have commas, as in runs/lr=1e-4,r=8."""
        path = value.partition("=")[2].strip()
        return [value] if "," in path and os.path.isdir(as_path(path)) else _items([value])  # noqa: PTH112

    paths: dict[str, str] = {}
    for item in (item for value in values for item in items(value)):
        name, _, path = map(str.strip, item.partition("="))
        if not (name and name.isprintable() and path):
            raise SettingError(
                f"--adapters has {brief(item)}. Give NAME=PATH, as in --adapters=sql=runs/sql."
            )
        if name in paths or name == base:
            holder = "the base model" if name == base else "another adapter"
            raise SettingError(f"--adapters has the name {name!r}, as {holder} does. Rename it.")
        paths[name] = path
    return paths


def _take_key(flags: FlagValues) -> str | None:
    """Removes it from the flags, which processes send each other and print where they differ."""
    key = os.environ.get(KEY_VARIABLE) if flags.api_key is None else flags.api_key
    flags["api_key"].value = None
    if key is not None and not (key and all("!" <= character <= "~" for character in key)):
        raise SettingError(
            f"The API key is empty, or has white space or a character outside ASCII. Mend "
            f"--api_key or {KEY_VARIABLE}, or set neither to serve without a key."
        )
    return key


def _listen(flags: FlagValues, limits: ServerLimits, api_key: str | None) -> socket.socket:
    listener = listening.listen(flags.host, flags.port, limits)
    if api_key is None and not listening.is_local(listener.getsockname()[0]):
        warnings.warn(
            f"--host={flags.host} lets other machines use the model, and there is no key. Set "
            f"{KEY_VARIABLE}.",
            stacklevel=1,
        )
    if api_key is None and "*" in _items(flags.cors_origins):
        warnings.warn(
            "--cors_origins=* lets every page that a browser opens use the model, and there is no "
            f"key. Set {KEY_VARIABLE}.",
            stacklevel=1,
        )
    return listener
