"""Collects the settings of a run from files, arguments and the environment, each with its origin."""

import dataclasses
import json
import pathlib
import re
from collections.abc import Iterable, Mapping, Sequence

import yaml

from ..runtime.errors import UsageError
from ..runtime.storage import Location, locate
from . import maxtext_flags
from .presets import base_file, configs_folder, preset_file
from .review import review
from .schema import FLAGS
from .setting import Setting, Settings, suggestion
from .values import unquote

__all__ = ["Setting", "Settings", "collect", "gather"]

_MOST_NESTED_ITEMS = 10_000


def gather(argv: Sequence[str], environ: Mapping[str, str]) -> Settings:
    """The winning setting of each of our flags. Raises a `UsageError` for all that cannot pass."""
    return review(collect(argv, environ)).settings


def collect(argv: Sequence[str], environ: Mapping[str, str]) -> Settings:
    """The winning setting of every key: base.yml < the model preset < the user's files < overrides."""
    base = _read(base_file())
    defaults = {key: Setting(key, s.text, "the default", True, s.is_nested) for key, s in base.items()}
    has_file = bool(argv) and not _is_override(argv[0])
    files = _read_with_bases(_find(argv[0], locate("."), "The config file")) if has_file else {}
    overrides = _unique([*map(_from_argument, argv[has_file:]), *_from_environment(environ)])
    defaults |= {key: setting for key, setting in files.items() if setting.is_default}
    files = {key: setting for key, setting in files.items() if not setting.is_default}

    model_name = (defaults | files | overrides)["model_name"]
    preset = _read(file) if (file := preset_file(model_name.text)) else {}
    # A copy of base.yml sets every flag without meaning to.
    is_shadowed = preset and preset.keys() <= files.keys()
    if is_shadowed and (
        "model_name" in overrides or all(files[key].text == base[key].text for key in preset)
    ):
        raise UsageError(
            f"{model_name} would have no effect: {argv[0]} sets every flag of that preset, and files win. "
            "Remove the model's flags from the file."
        )
    return defaults | preset | files | overrides


def _is_override(argument: str) -> bool:
    """A file's name may hold an equals sign too."""
    key, equals, _ = argument.partition("=")
    return bool(equals) and (key in FLAGS or not locate(argument).is_file())


def _find(name: str, folder: Location, subject: str) -> Location:
    """Looks for a config in `folder`, and then among the packaged ones."""
    is_relative = not (name.startswith("~") or "://" in name or pathlib.PurePath(name).is_absolute())
    file = locate(f"{folder}/{name}" if is_relative else name)
    packaged = configs_folder() / name.removeprefix("MaxText/").removeprefix("configs/")
    try:
        if file.exists():
            return file
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror or error}.") from None
    if is_relative and packaged.is_file():
        return locate(packaged)
    names = [path.relative_to(configs_folder()).as_posix() for path in configs_folder().rglob("*.yml")]
    raise UsageError(f"{subject} {name} does not exist.{suggestion(name, names, cutoff=0.7)}")


def _read_with_bases(file: Location, heirs: tuple[Location, ...] = ()) -> Settings:
    if file in heirs:
        raise UsageError(f"base_config goes in a circle: {' -> '.join(map(str, (*heirs, file)))}")
    # base.yml lies below the model preset, even when it, or a checkout's copy of it, is named outright.
    if _content(file).splitlines() == _content(base_file()).splitlines():
        return {}
    settings = _read(file)
    if _is_maxtexts_base(settings):
        return {key: dataclasses.replace(setting, is_default=True) for key, setting in settings.items()}
    base = settings.pop("base_config", None)
    if base is None or not base.text:
        return settings
    parent = _find(base.text, _folder_of_base(base.text, file), f"{base.origin}: the base_config")
    return _read_with_bases(parent, (*heirs, file)) | settings


def _is_maxtexts_base(settings: Settings) -> bool:
    """Google's base.yml, edited or not. It sets every flag, so it lies below the preset, as ours does."""
    return "base_config" not in settings and len(settings.keys() - FLAGS.keys()) > len(FLAGS)


def _folder_of_base(name: str, file: Location) -> Location:
    """The file's own, except in MaxText's tree, where a name may also start from the top of `configs`."""
    top = re.match(r"(.*/maxtext/configs)/", str(file), re.IGNORECASE)
    if top and not (file.parent / name).exists() and (locate(top[1]) / name).exists():
        return locate(top[1])
    return file.parent


def _content(file: Location) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror or error}.") from None


def _read(file: Location) -> Settings:
    # Nodes, not loaded values: they keep the text as typed, the line numbers and any repeated key.
    try:
        root = yaml.compose(_content(file), yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = _no_break_space(_content(file))
        raise UsageError(f"{file}{line} is not valid YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError:
        raise UsageError(f"{file} is not text in UTF-8 or UTF-16.") from None
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{file} must consist of `key: value` lines.")
    settings = (_from_nodes(key, value, f"{file}:{key.start_mark.line + 1}") for key, value in root.value)
    here = str(file.parent)
    return _unique(dataclasses.replace(s, text=s.text.replace("{config_dir}", here)) for s in settings)


def _no_break_space(content: bytes) -> str:
    """It comes with text pasted from a page, looks like a space, and is none to YAML."""
    for number, line in enumerate(content.splitlines(), 1):
        if "\N{NO-BREAK SPACE}".encode() in line.partition(b"#")[0]:
            return f" Line {number} has a no-break space; type a plain one."
    return ""


def _from_nodes(key_node: yaml.Node, node: yaml.Node, origin: str) -> Setting:
    key = str(key_node.value)
    if isinstance(node, yaml.ScalarNode):
        return Setting(key, node.value.strip(), origin)
    budget = iter(range(_MOST_NESTED_ITEMS))

    def plain(node: yaml.Node, depth: int) -> object:
        if depth > 20 or next(budget, None) is None:  # Aliases can make a value endless.
            raise UsageError(f"{key} ({origin}) is too large, or contains itself.")
        if isinstance(node, yaml.MappingNode):
            return {str(plain(name, depth + 1)): plain(value, depth + 1) for name, value in node.value}
        return node.value if isinstance(node, yaml.ScalarNode) else [plain(n, depth + 1) for n in node.value]

    return Setting(key, json.dumps(plain(node, 0), ensure_ascii=False), origin, is_nested=True)


def _from_argument(argument: str) -> Setting:
    key, equals, text = argument.partition("=")
    if not equals:
        raise UsageError(f"The argument {argument!r} is not of the form key=value.")
    return Setting(key, unquote(text), "command line")


def _from_environment(environ: Mapping[str, str]) -> Iterable[Setting]:
    ours = {f"M_{key.upper()}": key for key in FLAGS}
    variables = {f"M_{key.upper()}": key for key, rule in maxtext_flags.RULES.items() if rule.fits} | ours
    for name, text in environ.items():
        if name in variables:
            yield Setting(variables[name], unquote(text), f"variable {name}")
        # Other tools use the prefix too (M_ARENA_MAX), so only a near miss is taken for a mistake.
        elif name.startswith("M_") and (hint := suggestion(name.upper(), ours, cutoff=0.85)):
            raise UsageError(f"The environment variable {name} names no flag.{hint}")


def _unique(settings: Iterable[Setting]) -> Settings:
    found: Settings = {}
    for setting in settings:
        if setting.key in found and found[setting.key].text != setting.text:
            raise UsageError(f"{setting.key} is set twice: {found[setting.key]} and {setting}. Keep one.")
        found[setting.key] = setting
    return found
