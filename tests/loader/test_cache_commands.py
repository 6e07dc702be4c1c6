import gc
import json

import pytest

from llama_convert import native
from llama_convert.loader import load
from llama_convert.loader.opening import Options, open_model
from support.packed_files import TENSORS, flip_byte, write_model


def test_warm_builds_what_a_load_then_uses(cli, path, cache_folder):
    result = cli("warm", path, "--layout", "ssse3")
    assert (result.exit_code, "ssse3 variant" in result.output) == (0, True)
    (variant,) = cache_folder.glob("*-ssse3-*.variant")
    built = variant.stat().st_mtime_ns
    load(path, "ssse3")
    assert variant.stat().st_mtime_ns == built


def test_warm_writes_nothing_for_the_stored_layout(cli, path, cache_folder):
    assert "needs no variant" in cli("warm", path, "--layout", "portable").output
    assert {file.suffix for file in cache_folder.iterdir()} <= {".checked"}


def test_warm_fails_rather_than_reorder_in_memory(cli, path):
    result = cli("warm", path, "--layout", "avx2", "--cache-dir", path / "below a file")
    assert result.exit_code == 1
    assert "cannot use the cache" in result.output


def test_list_and_prune(cli, path, tmp_path, cache_folder):
    assert "0 variants" in cli("cache", "list", "--cache-dir", tmp_path / "absent").output
    running = load(path, "avx2")
    cli("warm", write_model(tmp_path / "other.bin", seed=1), "--layout", "ssse3")
    listing = cli("cache", "list").output
    for text in (f"{running.content_id}-avx2", str(path), "other.bin", "2 variants"):
        assert text in listing

    assert "removed 0 variants" in cli("cache", "prune").output
    pruned = cli("cache", "prune", "--max-size", "1K").output
    assert "removed 1 variant " in pruned
    assert "in use" in pruned
    running.close()
    assert "kept 0 variants" in cli("cache", "prune", "--all").output
    assert not list(cache_folder.iterdir())


def test_list_survives_a_damaged_variant(cli, path, cache_folder):
    load(path, "avx2").close()
    next(cache_folder.glob("*.variant")).write_bytes(b"junk")
    assert "(unreadable)" in cli("cache", "list").output


def test_a_bad_size_is_a_usage_error(cli):
    result = cli("cache", "prune", "--max-size", "plenty")
    assert (result.exit_code, "is not a size" in result.output) == (2, True)


@pytest.mark.parametrize("skip_experts", [False, True])
def test_verify_finds_a_damaged_variant_and_warm_rebuilds_it(
    cli, tmp_path, cache_folder, skip_experts
):
    other_layout = "avx2" if native.native_layout() == "portable" else "portable"
    tensors = TENSORS | {"layers.0.experts.0.up": ("q8_0", (16, 32))}
    path = write_model(tmp_path / "moe.bin", other_layout, tensors)
    open_model(path, Options(skip_experts=skip_experts)).close()
    (variant,) = cache_folder.glob("*.variant")
    sound = variant.read_bytes()
    flip_byte(variant, len(sound) // 2)
    result = cli("verify", path)
    assert result.exit_code == 1
    assert variant.name in result.output
    assert "llama-convert warm" in result.output
    del result  # its traceback keeps the variant mapped, and Windows cannot replace such a file
    gc.collect()
    assert cli("warm", path).exit_code == 0
    assert variant.read_bytes() == sound
    assert cli("verify", path).exit_code == 0


def test_list_as_json(cli, path, cache_folder):
    load(path, "avx2").close()
    (variant,) = cache_folder.glob("*.variant")
    report = json.loads(cli("cache", "list", "--json").stdout)
    assert (report["folder"], report["size"]) == (str(cache_folder), variant.stat().st_size)
    assert [(v["path"], v["source"]) for v in report["variants"]] == [(str(variant), str(path))]
