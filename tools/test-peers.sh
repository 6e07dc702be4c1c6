#!/usr/bin/env bash
# Run the tests marked `peers`, which call other tools' libraries. Arguments go to pytest.
#
# The libraries get an environment of their own, which also sees the project's. Wherever they are
# installed, transformers and peft import them, and that would slow the other tests and the peers
# in the benchmarks.
set -euo pipefail
cd "$(dirname "$0")/.."
project=${VENV:-.venv}/bin/python
python=build/peers/bin/python

site_packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

"$project" -m venv --without-pip build/peers
echo "import site; site.addsitedir('$(site_packages "$project")')" \
    >"$(site_packages $python)/project.pth"
# Naming torch makes pip fail, should one of these need another, and not download a CUDA build.
$python -m pip install --quiet torch==2.13.0 \
    bitsandbytes==0.51.0 compressed-tensors==0.21.0 deepspeed==0.20.4 'mlx[cpu]==0.32.5'

mapfile -t files < <(grep -rl --include='test_*.py' 'mark\.peers' tests)
$python -m pytest -q -p no:cacheprovider -m peers "${files[@]}" "$@"
