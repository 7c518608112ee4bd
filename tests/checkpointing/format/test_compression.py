import json

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from numcodecs import blosc

from MaxText import checkpointing
from MaxText.checkpointing.arrays.checksums import checksum
from MaxText.checkpointing.arrays.tree import DTYPES, Kind, Leaf
from MaxText.checkpointing.format import zarr
from MaxText.runtime.storage import locate
from tests.ckpt.tool import ckpt_json
from tests.support import states

WEIGHTS = np.random.default_rng(0).normal(0, 0.02, (1024, 1024))
ON = checkpointing.Options(checkpoint_compression=True)


def codec_of(step):
    return checkpointing.open_checkpoint(step).manifest.codec


@pytest.mark.parametrize(("dtype", "least"), [(jnp.bfloat16, 1.4), (np.float32, 1.17)])
def test_weights_shrink(tmp_path, dtype, least):
    checkpointing.save(tmp_path / "a", {"w": (w := WEIGHTS.astype(dtype))}, ON)
    assert w.nbytes / sum(locate(tmp_path).files().values()) > least
    states.assert_same(checkpointing.load(tmp_path / "a"), {"w": w})


def test_stock_orbax_reads_every_type_and_chunks_that_were_only_framed(tmp_path):
    state = {name: np.resize(np.arange(2), (3, 501)).astype(name) for name in DTYPES - {"uint2", "uint4"}}
    state["random"] = np.random.default_rng(0).integers(2**32, size=2**18, dtype=np.uint32)
    checkpointing.save(tmp_path / "a", state, ON)
    states.assert_same(ocp.PyTreeCheckpointer().restore(tmp_path / "a/items"), state)
    states.assert_same(checkpointing.load(tmp_path / "a"), state)


def test_only_a_sample_is_compressed_of_what_does_not_shrink(monkeypatch):
    compressed, compress = [], blosc.compress

    def counting(data, name, level, *rest):
        compressed.append(data.nbytes * level)
        return compress(data, name, level, *rest)

    monkeypatch.setattr(blosc, "compress", counting)
    noise = np.random.default_rng(0).integers(256, size=2**22, dtype=np.uint8)
    assert len(zarr.encode(noise, compressed=True).body) == noise.nbytes + 16
    assert 0 < sum(compressed) < noise.nbytes / 32
    noise[-(2**20) :] = 0
    assert len(zarr.encode(noise, compressed=True).body) < 0.8 * noise.nbytes


def test_a_frame_of_another_size_is_damage_even_with_a_good_checksum():
    leaf = Leaf(("w",), Kind.NUMPY, (500,), "uint8", chunk_shape=(500,))
    good, short, long = (bytes(zarr.encode(np.ones(n, np.uint8), True).body) for n in (500, 499, 501))
    for body in (short, long, good[:-1], good[:9], good[:16] + b"\xff" * (len(good) - 16)):
        with pytest.raises(checkpointing.DamageError):
            zarr.decode(zarr.Stored.of(body + checksum(body).to_bytes(4, "little")), leaf, "blosc")


def test_a_copy_of_an_old_step_has_todays_codec(tmp_path):
    old = locate(__file__).parent.parent.parent / "fixtures/format_1/2"
    ckpt_json("copy", old, tmp_path / "2")
    assert (codec_of(str(old)), codec_of(tmp_path / "2")) == ("zstd", "blosc")
    assert ckpt_json("diff", old, tmp_path / "2")["identical"]


def test_a_copy_whose_chunks_blosc_cannot_take_is_not_compressed(tmp_path, monkeypatch):
    checkpointing.save(tmp_path / "a", {"w": np.ones(100)}, ON)
    monkeypatch.setattr(zarr, "MOST_COMPRESSED_BYTES", 799)
    ckpt_json("copy", tmp_path / "a", tmp_path / "b")
    assert codec_of(tmp_path / "b") is None


@pytest.mark.slow
def test_by_default_a_bucket_is_compressed_and_no_disk(tmp_path, any_bucket):
    state = {"w": jnp.asarray(WEIGHTS[:64], jnp.bfloat16)}
    tier = {"enable_emergency_checkpoint": True, "local_checkpoint_period": 1}
    options = checkpointing.Options(local_checkpoint_directory=tmp_path / "local", **tier)
    with checkpointing.CheckpointManager(f"{any_bucket}/run", options) as manager:
        manager.save(0, state)
        manager.wait_until_finished()
        local = [json.loads(file.read_text()) for file in tmp_path.rglob("_MANIFEST.json")]
    assert [manifest["compressed"] for manifest in local] == [False]
    checkpointing.save(tmp_path / "disk", state)
    checkpointing.save(f"{any_bucket}/off", state, checkpointing.Options(checkpoint_compression=False))
    ckpt_json("copy", tmp_path / "disk", f"{any_bucket}/copy")
    steps = [f"{any_bucket}/run/0", f"{any_bucket}/copy", f"{any_bucket}/off", tmp_path / "disk"]
    assert list(map(codec_of, steps)) == ["blosc", "blosc", None, None]
    states.assert_same(checkpointing.load(steps[0], state), state)
    assert not ckpt_json("verify", steps[0])["damaged"]
