#!/usr/bin/env bash
# Installs the committed project from a wheel, an sdist and a git URL, each into a clean venv
# outside the checkout, and runs the main job there without torch.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
bin=$(cd "${VENV:-$root/.venv}/bin" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export LLAMA_CONVERT_CACHE=$work/cache

git clone --quiet "$root" source
# The wheel is built from the sdist, so this also shows that the sdist is whole.
"$bin/python" -m build --outdir dist source >build.log 2>&1 || { cat build.log; exit 1; }
"$bin/abi3audit" --strict dist/*-cp311-abi3-*.whl

modules() { grep -E '\.(py|pyi|typed)$' | sort; }
diff <(git -C source ls-files convert runtime loader models format native | modules) \
     <("$bin/python" -m zipfile -l dist/*.whl | cut -d' ' -f1 | sed 's|^llama_convert/||' | modules)

"$bin/python" -c 'import torch; torch.save({"up_proj.weight": torch.randn(48, 64)}, "in.pth")'
for package in dist/*.whl dist/*.tar.gz "git+file://$work/source"; do
    echo "== $package"
    rm -rf clean
    "$bin/python" -m venv --without-pip clean
    "$bin/pip" --python clean/bin/python install --quiet --no-compile "$package"
    clean/bin/python -c 'import importlib.util as u; raise SystemExit(bool(u.find_spec("torch")))'
    clean/bin/llama-convert --version
    clean/bin/llama-convert in.pth q8.bin --dtype q8_0
    clean/bin/llama-convert verify q8.bin
    clean/bin/python "$root/examples/multiply.py" q8.bin
done

expect_extra() {
    local extra=$1 output
    shift
    if output=$(clean/bin/llama-convert "$@" 2>&1) || [[ $output != *"llama-convert[$extra]"* ]]; then
        echo "llama-convert $* does not name the $extra extra: $output"
        exit 1
    fi
}
"$bin/pip" --python clean/bin/python uninstall --quiet --yes huggingface_hub # tokenizers brings it
expect_extra hub hf://HuggingFaceTB/SmolLM2-135M-Instruct out.bin
expect_extra gguf q8.bin out.gguf
expect_extra dask q8.bin out.bin --scheduler tcp://127.0.0.1:1

# Each of these extras, alone, does its job.
PYTHONPATH=$root/tests "$bin/python" -c 'from support.tiny_models import *; tiny_llama("folder")'
with_extra() {
    rm -rf clean
    "$bin/python" -m venv --without-pip clean
    "$bin/pip" --python clean/bin/python install --quiet --no-compile "$(echo dist/*.whl)[$1]"
}
clean/bin/llama-convert folder tiny.bin --dtype q4_k_m
with_extra text
clean/bin/llama-convert generate tiny.bin Hello --max-tokens 4
with_extra gguf
clean/bin/llama-convert folder tiny.gguf --dtype q4_k_m
clean/bin/llama-convert tiny.gguf back --to hf
echo "packaging: OK"
