"""Finding a config, applying command-line overrides, and moving options in and out."""

import ast
import dataclasses
import difflib
import inspect
import os
import re
import runpy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from absl import flags
from ml_collections import ConfigDict, config_flags
from ml_collections.config_flags import config_path

from neuralwx.command import refuse_arguments
from neuralwx.errors import UserError

Options = TypeVar("Options")

# The wheel holds the checkout's `configs` inside the package.
_PACKAGE = Path(__file__).parent
PRESETS = (
    _PACKAGE / "configs"
    if (_PACKAGE / "configs").is_dir()
    else _PACKAGE.parent / "configs"
)


def load_config(name: str, overrides: Sequence[str] = ()) -> ConfigDict:
    """Runs a config file, which is code, and applies flags such as `--config.steps=9`.

    Args:
      name: a Python file or a preset, then perhaps a colon and a size.
    """
    path, size = _locate(name)
    get_config = runpy.run_path(str(path)).get("get_config")
    if get_config is None:
        raise UserError(f"{path} defines no get_config().")
    sizes = [size] if size else []
    try:
        inspect.signature(get_config).bind(*sizes)
    except TypeError:
        advice = "takes no size" if size else "needs a size after a colon"
        raise UserError(f"--config={name}: {path.name} {advice}.") from None
    config = _override(get_config(*sizes), overrides)
    if config.get("init_from") and "init_changes" in config:
        # A model's option that is set by a flag is meant, whatever init_from's is.
        named = re.findall(
            r"^--(?:no)?config\.model\.(\w+)", "\n".join(overrides), re.MULTILINE
        )
        config.init_changes = tuple(dict.fromkeys([*config.init_changes, *named]))
    return config


def config_name(name: str) -> str:
    """`graphcast_small`, for `configs/graphcast.py:small`."""
    path, size = _locate(name)
    return f"{path.stem}_{size}" if size else path.stem


def choose_size(size: str, sizes: Mapping[str, Options]) -> Options:
    if size not in sizes:
        raise UserError(
            f"There is no size {size!r}. After the colon, put one of {', '.join(sizes)}."
        )
    return sizes[size]


def check_precision(precision: str) -> None:
    if precision not in ("float32", "bfloat16", "float64"):
        raise UserError(
            f"precision is {precision!r}. Use float32, bfloat16 or float64."
        )


def to_config(options: Any) -> ConfigDict:
    """A dataclass's fields, in a form that flags can override."""
    return ConfigDict(dataclasses.asdict(options))


def from_config(cls: type[Options], config: ConfigDict | Mapping[str, Any]) -> Options:
    """The dataclass `cls`, from the fields of `config` that it has."""
    names = (field.name for field in dataclasses.fields(cls))  # type: ignore[arg-type]
    return cls(**{name: _frozen(config[name]) for name in names if name in config})


def _frozen(value: Any) -> Any:
    """JSON gives lists for tuples."""
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _locate(name: str) -> tuple[Path, str]:
    file, _, size = os.path.expanduser(name).partition(":")
    presets = {path.stem: path for path in sorted(PRESETS.glob("*.py"))}
    if file in presets:
        return presets[file], size
    if Path(file).is_file() and file.endswith(".py"):
        return Path(file), size
    raise UserError(
        f"--config={name} is neither a Python file nor a preset ({', '.join(presets)})."
    )


def _override(config: ConfigDict, overrides: Sequence[str]) -> ConfigDict:
    values = flags.FlagValues()
    try:
        arguments = ["train", *filter(None, (_prepared(config, x) for x in overrides))]
        config_flags.DEFINE_config_dict(
            "config", config, flag_values=values, sys_argv=arguments
        )
        refuse_arguments(values(arguments)[1:])
    except (LookupError, AttributeError, TypeError, flags.Error) as error:
        raise UserError(
            "Bad flag: " + re.sub(r"\s+", " ", str(error.args[0]))
        ) from None
    return values.config


def _prepared(config: ConfigDict, argument: str) -> str | None:
    """The flag as ml_collections should see it, or None if it has been applied here."""
    match = re.fullmatch(r"--config\.([^=]+)=(.*)", argument, re.DOTALL)
    if not match:
        return argument
    path, text = match.groups()
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        value = text
    table, _, name = path.partition(".")
    if (
        table == "loss_weights"
    ):  # Its keys are the user's variables, so any may be added.
        if not (name or isinstance(value, dict)):
            raise UserError(
                "Give a variable's weight as --config.loss_weights.NAME=0.1."
            )
        config[table] = ConfigDict(
            {**config[table], **({name: value} if name else value)}
        )
        return None
    try:
        current = config_path.get_value(path, config)
    except (LookupError, AttributeError, ValueError):
        groups = {k: x for k, x in config.items() if isinstance(x, ConfigDict)}
        known = [*config, *(f"{k}.{name}" for k, x in groups.items() for name in x)]
        close = difflib.get_close_matches(path, known, 1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise UserError(f"The config has no field {path}.{hint}") from None
    if isinstance(current, ConfigDict):
        raise UserError(f"Set the fields of {path} one by one: {', '.join(current)}.")
    if isinstance(current, tuple) and isinstance(value, str):  # As in 6h,24h.
        items = (item.strip(" '\"") for item in value.strip("()[]").split(","))
        return f"--config.{path}={tuple(filter(None, items))}"
    return argument
