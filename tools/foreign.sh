# Shared by test-windows.sh and test-arm.sh: set up another platform's Python under build/.
# Needs micromamba, and a virtual environment with pip in $VENV.

cd "$(dirname "$0")/.."
VENV=${VENV:-.venv}

# install_python FOLDER CONDA_PLATFORM PIP_ARGUMENT...
install_python() {
    local folder=$1 platform=$2
    shift 2
    [ -e "$folder/installed" ] && return
    rm -rf "$folder"
    micromamba create --quiet --yes --prefix "$PWD/$folder/python" --platform "$platform" \
        --override-channels --channel conda-forge python=3.11
    local dependencies
    mapfile -t dependencies < <("$VENV/bin/python" -c '
import tomllib
with open("pyproject.toml", "rb") as file:
    print(*tomllib.load(file)["project"]["dependencies"], sep="\n")')
    "$VENV/bin/python" -m pip install --quiet --no-compile --only-binary=:all: \
        --python-version 3.11 --target "$folder/site" "$@" \
        "${dependencies[@]}" "numpy<2.4" hypothesis psutil pytest
    touch "$folder/installed"
}

# copy_package FOLDER: the source in its installed shape, without this machine's extension.
copy_package() {
    local package=$1/site/llama_convert
    rm -rf "$package"
    mkdir -p "$package"
    tar -c --exclude='*.so' --exclude=__pycache__ convert runtime loader models format native | tar -x -C "$package"
    "$VENV/bin/python" -c '
import importlib.metadata, pathlib, sys
folder = pathlib.Path(sys.argv[1] + ".dist-info")  # for --version
folder.mkdir(exist_ok=True)
version = importlib.metadata.version("llama-convert")
(folder / "METADATA").write_text(f"Name: llama-convert\nVersion: {version}\n")' "$package"
}

# The flags that setup.py gives gcc.
EXTENSION_FLAGS=(-shared -std=c11 -O3 -ffp-contract=off -fno-trapping-math -fvisibility=hidden
    -Wall -DPy_LIMITED_API=0x030B0000)

# Test files that import torch, gguf or another oracle cannot be collected there.
torch_free_tests() {
    local oracles='torch|transformers|safetensors|gguf|sentencepiece|onnx|dask|distributed'
    local unusable
    unusable=$(grep -lE "^(import|from) ($oracles)\b" tests/support/*.py |
        sed -E 's|tests/support/(.*)\.py|\|support\\.\1|' | tr -d '\n')
    grep -rLE --include='test_*.py' "^(import|from) ($oracles$unusable)\b" \
        tests/{native,format,compatibility,loader/experts,loader/state} tests/{loader,convert}/test_*.py | sort
}
