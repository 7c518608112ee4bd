"""Other people's trainers, unedited, under the launcher. `make test-programs` runs these.

Each is killed, has a bit of its newest checkpoint changed, and is launched again. What it ends on is compared
with an undisturbed run on stock Orbax.
"""

import importlib.util
import json
import pathlib
import re
import shutil

import jax
import numpy as np
import pytest

from MaxText import checkpointing
from tests.support import maxtext
from tests.support.maxtext import OURS, STOCK, Run
from tests.support.processes import QUICK, REPOSITORY, run_job

pytestmark = [
    pytest.mark.optional,
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not importlib.util.find_spec("tunix"), reason="run make test-programs"),
]

HERE = pathlib.Path(__file__).parent
LAUNCHER = ["-m", "MaxText.launch", "--no-standby"]
KILLED, RESTARTING = [*LAUNCHER, "--", HERE / "killed.py"], [*LAUNCHER, "--max-restarts=1", "--"]
STEPS = 6


def run(folder, *words, status=0):
    maxtext.require_isolation()
    (result,) = run_job(words, env=QUICK | {"HOME": str(folder)}, cwd=folder, timeout=900)
    assert result.returncode == status, result.stdout + result.stderr
    assert "stays on Orbax" not in result.stdout + result.stderr
    return result.stdout + result.stderr


def weights(log):
    return re.search(r"^weights [1-9]\d+ \w+", log, re.MULTILINE)[0]


def change_a_bit(folder):
    """In the middle of the largest file of arrays. Returns the checkpoint's folder."""
    saved = [
        file.parent for file in folder.rglob("_CHECKPOINT_METADATA") if re.search(r"\d$", file.parent.name)
    ]
    newest = max(path for path in saved if "tmp" not in path.name)
    file = max(newest.glob("**/d/*"), key=lambda path: path.stat().st_size)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    return newest


def assert_fell_back(log, damaged):
    step = int(damaged.name.rpartition("_")[2])
    assert re.search(rf"Step {step} in \S+ is damaged", log), log
    assert f"Resumed from step {step - 1} " in log, log


def damaged_run(tmp_path, program):
    """Returns the program's command, the weights that it must end on, and its damaged checkpoint."""
    file, *options = program.split()
    script = HERE / f"theirs/with_{file}.py"
    expected = weights(run(tmp_path, script, "stock", *options))
    run(tmp_path, *KILLED, script, "ours", *options, status=137)
    return [script, "ours", *options], expected, change_a_bit(tmp_path / "ours")


@pytest.mark.parametrize("program", ["tunix", "tunix lora", "keras", "kauldron"])
def test_a_program_with_a_manager_ends_on_the_same_weights(tmp_path, program):
    command, expected, damaged = damaged_run(tmp_path, program)
    log = run(tmp_path, *RESTARTING, *command)
    assert_fell_back(log, damaged)
    assert weights(log) == expected


@pytest.mark.parametrize("program", ["flax", "brax"])
def test_a_program_that_finds_its_own_checkpoints_raises(tmp_path, program):
    command, expected, damaged = damaged_run(tmp_path, program)
    log = run(tmp_path, *RESTARTING, *command, status=2)
    assert re.search(rf"{damaged.name}\S* is damaged", log), log
    shutil.rmtree(damaged)
    assert weights(run(tmp_path, *RESTARTING, *command)) == expected


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """By the name of MaxText's config, the flags for a small data set and its tokenizer."""
    import pyarrow.parquet
    import tokenizers
    import transformers

    folder, words = tmp_path_factory.mktemp("data"), (REPOSITORY / "LICENSE").read_text().split()
    special = {"pad_token": "<pad>", "unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    known = dict.fromkeys([*special.values(), "user", "assistant", *words])
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({x: i for i, x in enumerate(known)}, "<unk>")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = (
        "{% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=template, **special
    )
    wrapped.save_pretrained(folder / "tokenizer")
    rows = []
    for start in range(500):
        ask, good, bad = (" ".join(words[start + n : start + n + 4]) for n in (0, 4, 8))
        messages = [{"role": "user", "content": ask}, {"role": "assistant", "content": good}]
        rows.append({"messages": messages, "prompt": ask, "chosen": good, "rejected": bad})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := folder / "rows.parquet")
    return {
        "tokenizer_path": folder / "tokenizer",
        "tokenizer_type": "huggingface",
        "vocab_size": 1024,
        "dtype": "float32",
        "eval_interval": -1,
        "grain_worker_count": 0,
        "dataset_type": "hf",
        "hf_path": "parquet",
        "hf_train_files": file,
        "train_split": "train",
        "hf_eval_split": "''",
    }


def arrays(step):
    loaded = checkpointing.load(step / ("items" if (step / "items").exists() else "model_params"))
    is_key = lambda x: jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)  # noqa: E731
    return jax.tree.map(lambda x: np.asarray(jax.random.key_data(x) if is_key(x) else x).tobytes(), loaded)


@pytest.mark.parametrize("kind", ["pre-training", "native-sft", "sft", "lora", "dpo"])
def test_maxtext_ends_on_the_same_weights(tmp_path, data, kind):
    stock = ours = "maxtext.trainers.post_train.sft.train_sft"
    config, flags = "post_train/sft.yml", data
    if kind == "pre-training":
        stock, ours, config, flags = STOCK, OURS, "base.yml", maxtext.write_text_records(tmp_path)
    elif kind == "native-sft":
        grain = {
            "dataset_type": "grain",
            "grain_file_type": "parquet",
            "grain_train_files": data["hf_train_files"],
        }
        stock, ours, flags = STOCK, OURS, data | grain | {"use_tunix_gradient_accumulation": False}
    elif kind == "lora":
        lora = {"enable_lora": True, "lora_rank": 4, "lora_alpha": 8, "lora_module_path": ".*mlp/wo"}
        flags = data | {f"lora.{name}": value for name, value in lora.items()}
    elif kind == "dpo":
        stock = ours = "maxtext.trainers.post_train.dpo.train_dpo"
        columns = {"train_data_columns": json.dumps(["prompt", "chosen", "rejected"])}
        shrunk = {"override_model_config": True, "decoder_block": "qwen3"}  # It needs a model with a name.
        config, flags = "post_train/dpo.yml", data | columns | shrunk
    whole, broken = (Run(tmp_path / x, devices=1, steps=STEPS, checkpoint_period=1, **flags) for x in "ab")
    config = maxtext.installed_at() / "configs" / config
    whole.launch(stock, config=config)
    broken.launch([*KILLED, "-m", ours], status=137, config=config)
    damaged = change_a_bit(broken.checkpoints)
    log = broken.launch([*RESTARTING, "-m", ours], config=config)
    assert_fell_back(log, damaged)
    assert "stays on Orbax" not in log
    before, last = map(str, whole.steps()[-2:])
    assert arrays(broken.checkpoints / last) == arrays(whole.checkpoints / last)
    assert arrays(whole.checkpoints / last) != arrays(whole.checkpoints / before)


def test_maxtext_makes_a_checkpoint_for_decoding_and_none_from_a_damaged_step(tmp_path):
    (source := Run(tmp_path / "source", devices=1, steps=2)).launch(OURS)
    module, path = "maxtext.utils.generate_param_only_checkpoint", source.checkpoints / "1/items"
    stock, ours = (Run(tmp_path / x, devices=1, load_full_state_path=path, force_unroll=True) for x in "ab")
    stock.launch(module)
    ours.launch([*RESTARTING, "-m", module])
    assert (ours.checkpoints / "0/_MANIFEST.json").exists()
    assert arrays(ours.checkpoints / "0") == arrays(stock.checkpoints / "0")
    change_a_bit(source.checkpoints)
    assert "is damaged" in ours.launch([*RESTARTING, "-m", module], status=2)
