#!/usr/bin/env bash
# Trains the language model in new environments: from the wheel on two torches, and from git.
set -euo pipefail
python=$1 wheel=$2
checkout=$(cd "$(dirname "$0")/.." && pwd)
pinned=$(grep '^torch==' "$checkout/requirements-dev.txt")
oldest='torch==2.4.*'

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp -r "$checkout/examples" "$work"
cd "$work"

try() {
  echo "== $*"
  "$python" -m venv --clear venv
  venv/bin/pip install --quiet "$@"
  PATH=/usr/bin:/bin timeout 300 venv/bin/horosignrun -np 2 venv/bin/python \
    examples/language_model.py --steps 50 | tail -n 1 | grep 'replicas bit-identical'
}

try "${wheel}[openmpi,examples]" "$pinned"
try "git+file://$checkout" openmpi tqdm "$pinned"
try "${wheel}[openmpi,examples]" "$oldest"
