#!/usr/bin/env bash
# Run the tests that need no torch on aarch64 Linux under qemu. Arguments go to pytest instead of
# the default list of tests. Debian: qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross.
set -euo pipefail
source "$(dirname "$0")/foreign.sh"

root=$PWD/build/arm
install_python build/arm linux-aarch64 \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64
copy_package "$root/site"
compile_core "$root/site" aarch64-linux-gnu-gcc -fPIC -I"$root/python/include/python3.11"
aarch64-linux-gnu-gcc -shared -pthread "${objects[@]}" -lm \
    -o "$root/site/llama_convert/native/_core.abi3.so"

# Python takes this script for its own executable, so the tests' subprocesses are emulated too.
python=$root/python/bin/emulated-python
cat >"$python" <<'SCRIPT'
#!/bin/sh
exec qemu-aarch64 -L /usr/aarch64-linux-gnu -0 "$0" "$(dirname "$0")/python3.11" "$@"
SCRIPT
chmod +x "$python"

export PYTHONPATH=$root/site PYTHONPYCACHEPREFIX=$root/bytecode
# Those two start the command dozens of times, which takes many minutes under emulation.
[ $# -gt 0 ] || set -- $(torch_free_tests | grep -vE 'convert/test_(command|faults)')
# qemu 7.2 aborts when the child of a process with threads starts a thread.
"$python" -m pytest -q -p no:cacheprovider "$@" \
    --deselect tests/loader/test_prefetch.py::test_a_fork_during_prefetch \
    --deselect 'tests/loader/test_workers.py::test_workers_map_a_pickled_model_again[fork]'
