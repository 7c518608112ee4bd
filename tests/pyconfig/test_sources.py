"""Finding config files, and the order in which files, presets and overrides win."""

import pathlib
import re

import pytest

from MaxText import pyconfig
from MaxText.runtime.errors import UsageError

RUNNABLE = ["run_name=test", "dataset_type=synthetic"]


@pytest.fixture(autouse=True)
def _empty_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    path = pathlib.Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def initialize(file, *overrides, **environ):
    return pyconfig.initialize([file, *RUNNABLE, *overrides], environ)


def test_overrides_beat_files_beat_their_bases_beat_the_preset_beats_the_defaults():
    write("shared/common.yml", "base_config: base.yml\nhead_dim: 2\nbase_mlp_dim: 2\nvocab_size: 2")
    write("runs/run.yml", "base_config: ../shared/common.yml\nbase_mlp_dim: 3\nvocab_size: 3")
    config = initialize("runs/run.yml", "vocab_size=4", M_MODEL_NAME="Llama2-7B")
    assert (config.vocab_size, config.base_mlp_dim, config.head_dim) == (4, 3, 2)
    assert (config.model_name, config.base_emb_dim, config.adam_b2) == ("llama2-7b", 4096, 0.95)


@pytest.mark.parametrize(
    "name", ["base.yml", "configs/base.yml", "MaxText/configs/base.yml", "quickstart.yml"]
)
def test_packaged_configs_are_found_from_any_folder_and_take_a_preset(name):
    assert initialize(name, "model_name=smollm2-135m").base_emb_dim == 576


def test_the_config_file_may_be_left_out_or_have_an_equals_sign():
    assert pyconfig.initialize(RUNNABLE, {}) == initialize("base.yml")
    assert initialize(write("lr=3.yml", "steps: 7")).steps == 7


def test_the_printed_config_says_where_flags_were_set_and_is_a_config_for_the_same_run():
    arguments = ["quickstart.yml", "run_name=größe #7", r"trainable_parameters_mask=a\.b", "log_period=5"]
    printed = pyconfig.printout([*arguments, "--print-config"], {})
    assert 'run_name: "größe #7"  # command line\n' in printed
    assert "\nadam_b1: 0.9\n" in printed
    assert pyconfig.initialize([write("printed.yml", printed)], {}) == pyconfig.initialize(arguments, {})
    assert pyconfig.printout(arguments) is None
    assert re.fullmatch(r"maxtext-checkpointing \d\S+", pyconfig.printout(["--version"]))


def test_config_dir_is_the_folder_of_the_file_that_has_it(tmp_path):
    write("model/model.yml", "load_parameters_path: '{config_dir}/0'")
    config = initialize(write("run.yml", "base_config: model/model.yml"))
    assert config.load_parameters_path == f"{tmp_path}/model/0"


def test_a_file_in_the_working_folder_wins_over_the_packaged_one():
    assert initialize(write("quickstart.yml", "steps: 7")).steps == 7


def test_a_copy_of_base_yml_lies_below_the_preset_until_it_is_edited():
    defaults = (pyconfig.configs_folder() / "base.yml").read_text()
    assert initialize(write("copy.yml", defaults), "model_name=llama2-7b").base_emb_dim == 4096
    write("copy.yml", defaults.replace("adam_b1: 0.9", "adam_b1: 0.8"))
    with pytest.raises(UsageError, match=r"model_name=llama2-7b \(command line\) would have no effect"):
        initialize("copy.yml", "model_name=llama2-7b")
    write("copy.yml", re.sub("(?m)^model_name:.*", "model_name: llama2-7b", defaults))
    with pytest.raises(UsageError, match="would have no effect"):
        initialize("copy.yml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows_editors_are_read(encoding):
    config = initialize(write("run.yml", "steps: 7\r\nmetrics_file: größe\r\n".encode(encoding)))
    assert (config.steps, config.metrics_file) == (7, "größe")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\nlearning_rat: 1", r"learning_rat \(.*run.yml:2\) is not a flag. Did you mean learning_rate\?"),
        ("quux: 1", r"quux \(.*run.yml:1\) is not a flag. All flags are listed in .*base.yml"),
        ("steps: 1\nsteps: 2", r"set twice: steps=1 \(.*run.yml:1\) and steps=2 \(.*run.yml:2\)"),
        ("steps: [1]", r"steps \(.*run.yml:1\) takes one value"),
        ("steps: 1\n  packing: true", "run.yml:2 is not valid YAML"),
        ("steps:\xa01\npacking: true".encode(), "not valid YAML: .* Line 1 has a no-break space"),
        ("steps=1", "run.yml must consist of `key: value` lines"),
        (b"steps: \xff", "run.yml is not text"),
        ("base_config: run.yml", "goes in a circle: .*run.yml -> .*run.yml"),
        ("base_config: bse.yml", "run.yml:1: the base_config bse.yml does not exist. Did you mean base.yml"),
        ("model_name: gpt", r"model_name=gpt \(.*run.yml:1\): It must be one of default, .*llama2-7b"),
        ("mesh_axes: &a [*a]", "too large, or contains itself"),
    ],
)
def test_a_mistake_in_a_file_is_named_with_its_line(content, message):
    with pytest.raises(UsageError, match=message):
        initialize(write("run.yml", content))


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["steps=1"], "(?s)2 problems:.*Set run_name.*There is no data to train on"),
        (["setps=1"], r"setps \(command line\) is not a flag. Did you mean steps\?"),
        (["quikstart.yml"], "quikstart.yml does not exist. Did you mean quickstart.yml"),
        (["."], "Cannot read"),
        (["quickstart.yml", "steps", "1"], "'steps' is not of the form key=value"),
        (["quickstart.yml", "--steps=1"], r"Did you mean steps\?"),
        (["quickstart.yml", "steps=1", "steps=2"], "steps is set twice"),
    ],
)
def test_a_mistake_in_the_arguments_is_explained(argv, message):
    with pytest.raises(UsageError, match=message):
        pyconfig.initialize(argv, {})


def test_a_flag_set_by_argument_and_by_variable_is_refused():
    with pytest.raises(UsageError, match=r"steps=1 \(command line\) and steps=2 \(variable M_STEPS\)"):
        initialize("base.yml", "steps=1", M_STEPS="2")


@pytest.mark.parametrize("name", ["M_STEP", "M_STPES", "M_steps"])
def test_a_variable_that_nearly_names_a_flag_is_refused(name):
    with pytest.raises(UsageError, match=rf"{name} names no flag. Did you mean M_STEPS\?"):
        initialize("base.yml", **{name: "2"})


def test_the_variables_of_other_tools_are_left_alone():
    foreign = dict.fromkeys(["M_ARENA_MAX", "M_MMAP_THRESHOLD", "M_HOME", "M_OPTS", "M_PATH", "STEPS"], "2")
    assert initialize("base.yml", **foreign) == initialize("base.yml")


def test_the_process_environment_is_the_default(monkeypatch):
    monkeypatch.setenv("M_STEPS", "7")
    assert pyconfig.initialize(["quickstart.yml"]).steps == 7
