# Shared by the scripts that test a build of their own: sanitised, or for another platform.

cd "$(dirname "$0")/.."
VENV=${VENV:-.venv}

# copy_package SITE: the source in its installed shape, without this machine's extension.
copy_package() {
    local package=$1/llama_convert
    rm -rf "$package"
    mkdir -p "$package"
    tar -c --exclude='*.so' --exclude=__pycache__ convert runtime loader models format native |
        tar -x -C "$package"
    "$VENV/bin/python" -c '
import importlib.metadata, pathlib, sys
folder = pathlib.Path(sys.argv[1] + ".dist-info")  # for --version
folder.mkdir(exist_ok=True)
version = importlib.metadata.version("llama-convert")
(folder / "METADATA").write_text(f"Name: llama-convert\nVersion: {version}\n")' "$package"
}

# compile_core SITE COMPILER FLAG...: put an object beside each C file of that copy, with the flags
# that setup.py gives gcc and then these. The objects' paths are left in `objects`.
compile_core() {
    local package=$1/llama_convert compiler=$2
    shift 2
    find native/src -name '*.c' | xargs -P "$(nproc)" -I{} \
        "$compiler" -c -std=c11 -O3 -ffp-contract=off -fno-trapping-math -fvisibility=hidden \
        -Wall -DPy_LIMITED_API=0x030B0000 "$@" {} -o "$package/{}.o"
    mapfile -t objects < <(find "$package" -name '*.o')
}
