import jax
import pytest
from jax._src import compiler

from MaxText.runtime.job.agreement import Channel
from MaxText.runtime.storage import locate
from MaxText.training import compilation_cache
from tests.support.board import on_threads

SETTINGS = [
    "jax_compilation_cache_dir",
    "jax_persistent_cache_enable_xla_caches",
    "jax_persistent_cache_min_compile_time_secs",
]


@pytest.fixture(autouse=True)
def _own_settings():
    before = {name: jax.config.values[name] for name in SETTINGS}
    yield
    for name, value in before.items():
        jax.config.update(name, value)


def test_xla_is_not_handed_a_bucket_that_it_cannot_open():
    compilation_cache.set_up("gs://bucket/cache", "gpu", Channel(60))
    assert jax.config.values["jax_compilation_cache_dir"] == "gs://bucket/cache"
    owner = compiler.get_compile_options(1, 1)  # its parts do not keep it alive
    options = owner.executable_build_options.debug_options
    assert options.xla_gpu_per_fusion_autotune_cache_dir == options.xla_gpu_kernel_cache_file == ""


@pytest.mark.parametrize(
    ("platform", "folders", "kept"), [("gpu", "aaa", True), ("gpu", "aab", False), ("tpu", "aab", True)]
)
def test_gpus_keep_programs_only_where_all_of_them_see_them(tmp_path, platform, folders, kept):
    def ask(channel):
        return compilation_cache.why_unusable(locate(tmp_path / folders[channel.process]), platform, channel)

    (answer,) = set(on_threads(3, ask))
    assert answer is None if kept else answer.startswith("process 2 cannot see")
    assert not list(tmp_path.glob("*/*"))


def test_a_cache_that_jaxs_own_variable_names_is_held_to_the_same_rule(tmp_path, caplog):
    (tmp_path / "file").touch()
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "file/cache"))
    on_threads(2, lambda channel: compilation_cache.set_up("", "gpu", channel))
    assert jax.config.values["jax_compilation_cache_dir"] is None
    assert "Compiled programs are not kept" in caplog.text
