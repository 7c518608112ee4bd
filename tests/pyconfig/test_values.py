"""Values as people type them, and the messages for those that cannot be meant."""

import dataclasses
import json
import subprocess
import sys

import pytest
import yaml

from MaxText import pyconfig
from MaxText.runtime.errors import UsageError


@pytest.fixture(params=["argument", "file", "variable"])
def configure(request, tmp_path):
    """Sets one flag on top of the quick start, in each of the three ways."""

    def configure(key, text):
        if request.param == "argument":
            return pyconfig.initialize(["quickstart.yml", f"{key}={text}"], {})
        if request.param == "variable":
            return pyconfig.initialize(["quickstart.yml"], {f"M_{key.upper()}": text})
        (tmp_path / "run.yml").write_text(f"base_config: quickstart.yml\n{key}: {text}\n")
        return pyconfig.initialize([str(tmp_path / "run.yml")], {})

    return configure


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("packing", "False", False),
        ("packing", "no", False),
        ("checkpoint_compression", "True", True),
        ("checkpoint_compression", "off", False),
        ("checkpoint_compression", "Auto", "auto"),
        ("learning_rate", "1e-3", 0.001),
        ("learning_rate", "1", 1.0),
        ("steps", "10_000", 10000),
        ("steps", "1e4", 10000),
        ("steps", "010", 10),
        ("max_num_checkpoints_to_keep", "None", None),
        ("max_num_checkpoints_to_keep", "~", None),
        ("num_slices", "-1", None),
        ("run_name", "007", "007"),
        ("run_name", "2026-12-25", "2026-12-25"),
        ("run_name", "no", "no"),
        ("run_name", "'lr=1e-3'", "lr=1e-3"),
        ("load_parameters_path", "None", ""),
        ("metrics_file", "~/metrics.jsonl", "~/metrics.jsonl"),
        ("remat_policy", "None", "none"),
        ("train_data_columns", "['body']", "body"),
        ("trainable_parameters_mask", r"['.*a\.b', 'c{1,2}', d]", (r".*a\.b", "c{1,2}", "d")),
        ("trainable_parameters_mask", "mlp/w[io]", ("mlp/w[io]",)),
        ("trainable_parameters_mask", "[]", ()),
    ],
)
def test_the_declared_type_decides_how_text_is_read(configure, key, text, value):
    found = getattr(configure(key, text), key)
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("steps", "ten", "must be a number"),
        ("steps", "1.5", "must be a whole number"),
        ("steps", "0", "must be at least 1, or -1"),
        ("steps", "None", "must be a number"),
        ("learning_rate", "nan", "must be a finite number"),
        ("adam_b1", "1", "must be at least 0 and below 1"),
        ("max_num_checkpoints_to_keep", "0", "must be at least 1"),
        ("packing", "maybe", "must be true or false"),
        ("checkpoint_restore_mode", "fast", "must be one of direct, single_slice, striped"),
        ("checkpoint_dir", "ftp://host/run", "ftp:// is not supported"),
        ("train_data_columns", "['a','b']", "one"),
        ("trainable_parameters_mask", "['(a']", "is not a regular expression"),
    ],
)
def test_a_bad_value_is_refused_with_its_flag_and_origin(configure, key, text, message):
    with pytest.raises(
        UsageError, match=rf"^{key}.* \((command line|variable M_\w+|.*run.yml:2)\).*{message}"
    ):
        configure(key, text)


def test_base_yml_lists_every_flag_and_nothing_else():
    listed = yaml.safe_load((pyconfig.configs_folder() / "base.yml").read_text())
    assert list(listed) == [field.name for field in dataclasses.fields(pyconfig.Config)]


def test_a_config_is_frozen_and_its_json_is_a_config_file_for_the_same_run(tmp_path):
    config = pyconfig.initialize(["quickstart.yml", "run_name=007"], {})
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.steps = 1
    (tmp_path / "stored.json").write_text(json.dumps(config.to_dict()))
    assert pyconfig.initialize([str(tmp_path / "stored.json")], {}) == config


def test_reading_a_config_does_not_import_jax():
    script = "import sys; from MaxText import pyconfig; pyconfig.initialize(['quickstart.yml'], {}); "
    script += "sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=pyconfig.configs_folder().parent)
