"""The configs that ship with this package: base.yml, and the model presets."""

import pathlib

from ..runtime.storage import Location, locate


def configs_folder() -> pathlib.Path:
    """The configs that ship with this package: inside it when installed, beside it in a checkout."""
    package = pathlib.Path(__file__).resolve().parents[1]
    installed = package / "configs"
    return installed if (installed / "base.yml").is_file() else package.parent / "configs"


def base_file() -> Location:
    return locate(configs_folder() / "base.yml")


def names() -> list[str]:
    return ["default", *sorted(path.stem for path in (configs_folder() / "models").glob("*.yml"))]


def is_known(model_name: str) -> bool:
    return _plain(model_name) in names()


def preset_file(model_name: str) -> Location | None:
    """None for `default`, and for a name that is not known."""
    name = _plain(model_name)
    return locate(configs_folder() / "models" / f"{name}.yml") if name in names()[1:] else None


def _plain(model_name: str) -> str:
    return model_name.lower().removesuffix("-instruct")  # Tuning leaves the architecture as it is.
