#!/usr/bin/env bash
# Run the tests of the C on emulated CPUs that have only SSSE3 or AVX2 kernels. qemu traps any newer
# instruction that strays into those. Arguments go to pytest. Debian: qemu-user.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${VENV:-.venv}/bin/python

# emulate CPU EXPECTED_ISA PYTEST_ARGUMENT...
# Emulation is slow, so only the tests that name that ISA are run. They reach each of its kernels.
emulate() {
    # A host may pin numpy's OpenBLAS to instructions that the emulated CPU lacks.
    OPENBLAS_CORETYPE=$1 qemu-x86_64 -cpu "$1,check=off" "$python" -c '
import sys, pytest
from llama_convert import native
if native.isa() != sys.argv[1]:
    sys.exit(f"expected {sys.argv[1]}, but {native.isa()} was chosen")
sys.exit(pytest.main(["-q", "-rfE", "-p", "no:cacheprovider", *sys.argv[2:]]))
' "$2" tests/native/{kernels,runtime} -k "$2 or every_platform" "${@:3}"
}

unset LLAMA_CONVERT_ISA
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
emulate Nehalem ssse3 "$@"
# numpy's own AVX2 loops can crash qemu 7.2, and they are not what is being tested.
NPY_DISABLE_CPU_FEATURES="AVX2 FMA3" emulate Haswell avx2 "$@"
