#!/usr/bin/env bash
# Installs onnxfit from a wheel and from a git URL, away from the checkout, and converts a model.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

python -m venv venv
venv/bin/pip wheel --quiet --no-deps --wheel-dir dist "$checkout"
for package in dist/*.whl "git+file://$checkout"; do
    venv/bin/pip install --quiet --constraint "$checkout/requirements.lock" "$package"
    venv/bin/python "$checkout/examples/make_model.py" example.onnx
    venv/bin/onnxfit convert example.onnx --precision fp16 --target cpu --report report.html
    test -f venv/lib/python*/site-packages/onnxfit/py.typed
    venv/bin/pip uninstall --quiet --yes onnxfit
done
