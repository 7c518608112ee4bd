"""Judges each setting by itself: a flag of ours, one of MaxText's that can pass, or a problem."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from ..runtime.errors import UsageError, listing
from . import maxtext_flags, presets
from .maxtext_flags import NEAREST_CHOICES, OTHER_CHOICES, SAME_AS, UNREAD_BY_SYNTHETIC
from .schema import FLAGS
from .setting import Setting, Settings, suggestion
from .values import parse, same

_LISTS = ("train_data_columns", "trainable_parameters_mask")
_MOST_NAMES = 12
_MOST_PROBLEMS = 100


@dataclasses.dataclass
class Review:
    """`settings` has our flags alone. The other fields are filled by what became of the rest."""

    settings: Settings = dataclasses.field(default_factory=dict)
    idle: list[Setting] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    unknown: list[Setting] = dataclasses.field(default_factory=list)
    mistakes: list[str] = dataclasses.field(default_factory=list)
    refusals: list[str] = dataclasses.field(default_factory=list)

    @property
    def notice(self) -> str:
        """What the user should know of MaxText's flags that passed. Empty if there were none."""
        if not self.idle and not self.notes:
            return ""
        lines = [f"These change nothing here: {_names(self.idle)}."] if self.idle else []
        lines += self.notes
        if not any(setting.is_default for setting in self.idle):
            lines.append("Flags that are not set have this trainer's defaults; --print-config shows them.")
        return f"Some settings are meant for Google's MaxText:{listing(lines, _MOST_PROBLEMS)}"


def review(settings: Settings) -> Review:
    """Raises one `UsageError` for all that is wrong."""
    found = Review()
    for setting in settings.values():
        if setting.key in FLAGS:
            _judge_ours(setting, settings, found)
        elif setting.key in SAME_AS:
            _judge_twin(setting, settings, found)
        else:
            _judge_foreign(setting, settings, found)
    # If the config is MaxText's, these are likely to be flags of another of its releases.
    if found.unknown and (found.refusals or any(setting.is_default for setting in found.unknown)):
        found.refusals.append(f"Not known here at all: {_names(found.unknown)}.")
    elif found.unknown:
        found.mistakes += [f"{s.key} ({s.origin}) is not a flag." for s in found.unknown]
        found.mistakes[-1] += f" All flags are listed in {presets.base_file()}."
    parts = [summary(found.mistakes)] if found.mistakes else []
    if found.refusals:
        parts.append(
            f"This trainer cannot do what these settings of Google's MaxText ask:"
            f"{listing(found.refusals, _MOST_PROBLEMS)}\n"
            "To run MaxText's own trainer on this checkpointing, give the same arguments to "
            "python -m MaxText.upstream."
        )
    if parts:
        raise UsageError("\n".join(parts))
    return found


def _names(settings: Sequence[Setting]) -> str:
    """Those that the user chose come first."""
    names = [setting.key for setting in sorted(settings, key=lambda setting: setting.is_default)]
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def summary(problems: Sequence[str]) -> str:
    if len(problems) == 1:
        return problems[0]
    indented = [problem.replace("\n", "\n  ") for problem in problems]
    return f"The config has {len(problems)} problems:{listing(indented, _MOST_PROBLEMS)}"


def value_of(setting: Setting) -> Any:
    if setting.is_nested and setting.key not in _LISTS:
        raise UsageError(
            f"{setting.key} ({setting.origin}) takes one value, not a list or a mapping. Quote text that "
            "starts with [ or {."
        )
    try:
        return parse(setting.text, FLAGS[setting.key])
    except ValueError as error:
        raise UsageError(f"{setting}: {error}") from None


def _judge_ours(setting: Setting, settings: Settings, found: Review) -> None:
    key, text = setting.key, setting.text.lower()
    if nearest := NEAREST_CHOICES.get(key, {}).get(text):
        found.notes.append(f"{setting}: {nearest} is used, which differs only in speed and memory.")
        setting = dataclasses.replace(setting, text=nearest)
    found.settings[key] = setting
    advice = OTHER_CHOICES.get(key, {}).get(text)
    if advice and key in UNREAD_BY_SYNTHETIC and _is_synthetic(settings):
        found.settings[key] = dataclasses.replace(setting, text=UNREAD_BY_SYNTHETIC[key])
        found.idle.append(setting)
    elif advice:
        found.refusals.append(f"{setting}: {advice}.")
    elif key == "model_name" and not presets.is_known(text):
        problem = f"{setting}: It must be one of {', '.join(presets.names())}."
        (found.refusals if maxtext_flags.has_model(text) else found.mistakes).append(problem)
    else:
        try:
            value_of(setting)
        except UsageError as error:
            found.mistakes.append(str(error))


def _is_synthetic(settings: Settings) -> bool:
    return same(settings["dataset_type"].text, "synthetic")


def _judge_twin(setting: Setting, settings: Settings, found: Review) -> None:
    key, default = SAME_AS[setting.key]
    twin, evaluates = settings[key], True
    with contextlib.suppress(UsageError):  # A bad value is reported for its own flag.
        evaluates = value_of(settings["eval_interval"]) > 0 or value_of(settings["eval_only"])
    follows = same(setting.text, default) and (setting.is_default or default == "0")  # 0: as in training
    if evaluates and not follows and not same(setting.text, twin.text):
        found.refusals.append(f"{setting}: evaluation goes by {twin}.")
    else:
        found.idle.append(setting)


def _judge_foreign(setting: Setting, settings: Settings, found: Review) -> None:
    rule = maxtext_flags.rule_for(setting.key)
    if rule is None:
        # Long names share whole words by chance, so they must be closer.
        if hint := suggestion(setting.key.lower(), FLAGS, 0.8 if len(setting.key) < 10 else 0.86):
            found.mistakes.append(f"{setting.key} ({setting.origin}) is not a flag.{hint}")
        else:
            found.unknown.append(setting)
        return
    is_default = same(setting.text, rule.default)
    unread = rule.only_for_files and _is_synthetic(settings)
    if rule.fits is None and rule.why and not is_default:
        found.notes.append(f"{setting.key} is not needed: {rule.why}.")
    elif rule.fits is None or unread or any(same(setting.text, value) for value in rule.fits):
        found.idle.append(setting)
    elif setting.is_default and rule.default and is_default:
        found.notes.append(f"{setting} does not hold here: {rule.why}.")
    else:
        only = f"only {rule.fits[0]} is supported" if rule.fits[0] else "it must be empty"
        found.refusals.append(f"{setting}: {rule.why or only}.")
