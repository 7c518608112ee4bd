"""Collects the settings of a run from files, arguments and the environment, each with its origin."""

import dataclasses
import difflib
import json
import pathlib
from collections.abc import Iterable, Mapping, Sequence

import yaml

from ..runtime.errors import UsageError
from ..runtime.storage import Location, locate
from .schema import FLAGS
from .values import unquote


@dataclasses.dataclass(frozen=True)
class Setting:
    """A flag as it was written, and where."""

    key: str
    text: str
    origin: str
    is_default: bool = False

    def __str__(self) -> str:
        return f"{self.key}={self.text or repr('')} ({self.origin})"


Settings = dict[str, Setting]


def configs_folder() -> pathlib.Path:
    """The configs that ship with this package: inside it when installed, beside it in a checkout."""
    package = pathlib.Path(__file__).resolve().parents[1]
    installed = package / "configs"
    return installed if (installed / "base.yml").is_file() else package.parent / "configs"


def gather(argv: Sequence[str], environ: Mapping[str, str]) -> Settings:
    """The winning setting of every flag: base.yml < the model preset < the user's files < overrides."""
    if not argv or ("=" in argv[0] and argv[0].partition("=")[0] in FLAGS):
        raise UsageError("The first argument must be a config file, as in: quickstart.yml steps=100")
    base = _read(_base_file())
    defaults = {key: Setting(key, setting.text, "the default", True) for key, setting in base.items()}
    files = _read_with_bases(_find(argv[0], locate("."), "The config file"))
    overrides = _unique([*map(_from_argument, argv[1:]), *_from_environment(environ)])

    model_name = (defaults | files | overrides)["model_name"]
    preset = _preset(model_name)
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


def _base_file() -> Location:
    return locate(configs_folder() / "base.yml")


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
    raise UsageError(f"{subject} {name} does not exist.{_suggestion(name, names)}")


def _read_with_bases(file: Location, heirs: tuple[Location, ...] = ()) -> Settings:
    if file in heirs:
        raise UsageError(f"base_config goes in a circle: {' -> '.join(map(str, (*heirs, file)))}")
    # base.yml lies below the model preset, even when it, or a checkout's copy of it, is named outright.
    if _content(file).splitlines() == _content(_base_file()).splitlines():
        return {}
    settings = _read(file)
    base = settings.pop("base_config", None)
    if base is None or not base.text:
        return settings
    base_file = _find(base.text, file.parent, f"{base.origin}: the base_config")
    return _read_with_bases(base_file, (*heirs, file)) | settings


def _preset(model_name: Setting) -> Settings:
    files = {path.stem: path for path in (configs_folder() / "models").glob("*.yml")}
    name = model_name.text.lower()
    if name == "default":
        return {}
    if name not in files:
        raise UsageError(f"{model_name}: It must be one of {', '.join(['default', *sorted(files)])}.")
    return _read(locate(files[name]))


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
    return _unique(_from_nodes(key, value, f"{file}:{key.start_mark.line + 1}") for key, value in root.value)


def _no_break_space(content: bytes) -> str:
    """It comes with text pasted from a page, looks like a space, and is none to YAML."""
    for number, line in enumerate(content.splitlines(), 1):
        if "\N{NO-BREAK SPACE}".encode() in line.partition(b"#")[0]:
            return f" Line {number} has a no-break space; type a plain one."
    return ""


def _from_nodes(key_node: yaml.Node, node: yaml.Node, origin: str) -> Setting:
    key = str(key_node.value)
    if key != "base_config":
        _require_flag(key, origin)
    if key in ("train_data_columns", "trainable_parameters_mask") and isinstance(node, yaml.SequenceNode):
        return Setting(key, json.dumps([str(item.value) for item in node.value], ensure_ascii=False), origin)
    if not isinstance(node, yaml.ScalarNode):
        raise UsageError(
            f"{key} ({origin}) takes one value, not a list or a mapping. Quote text that starts with [ or {{."
        )
    return Setting(key, node.value.strip(), origin)


def _from_argument(argument: str) -> Setting:
    key, equals, text = argument.partition("=")
    if not equals:
        raise UsageError(f"The argument {argument!r} is not of the form key=value.")
    _require_flag(key, "command line")
    return Setting(key, unquote(text), "command line")


def _from_environment(environ: Mapping[str, str]) -> Iterable[Setting]:
    variables = {f"M_{key.upper()}": key for key in FLAGS}
    for name, text in environ.items():
        if name in variables:
            yield Setting(variables[name], unquote(text), f"variable {name}")
        # Other tools use the prefix too (M_ARENA_MAX), so only a near miss is taken for a mistake.
        elif name.startswith("M_") and (hint := _suggestion(name.upper(), variables, cutoff=0.85)):
            raise UsageError(f"The environment variable {name} names no flag.{hint}")


def _require_flag(key: str, origin: str) -> None:
    if key not in FLAGS:
        hint = _suggestion(key.lower(), FLAGS) or f" All flags are listed in {_base_file()}."
        raise UsageError(f"{key} ({origin}) is not a flag.{hint}")


def _unique(settings: Iterable[Setting]) -> Settings:
    found: Settings = {}
    for setting in settings:
        if setting.key in found:
            raise UsageError(f"{setting.key} is set twice: {found[setting.key]} and {setting}. Keep one.")
        found[setting.key] = setting
    return found


def _suggestion(word: str, known: Iterable[str], cutoff: float = 0.7) -> str:
    matches = difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {matches[0]}?" if matches else ""
