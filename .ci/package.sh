#!/usr/bin/env bash
# Installs onnxfit away from the checkout (from a wheel, from a git URL, and beside onnxruntime-gpu),
# and converts a model.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$checkout"
"python$(<.python-version)" -m venv "$folder/venv"
cd "$folder"

venv/bin/pip wheel --quiet --no-deps --wheel-dir dist "$checkout"
for package in dist/*.whl "git+file://$checkout"; do
    venv/bin/pip install --quiet --constraint "$checkout/requirements.lock" "$package"
    venv/bin/python "$checkout/examples/make_model.py" example.onnx
    venv/bin/onnxfit convert example.onnx --precision fp16 --target cpu --report report.html
    test -f venv/lib/python*/site-packages/onnxfit/py.typed
    venv/bin/pip uninstall --quiet --yes onnxfit
done

# Beside another build of ONNX Runtime, that build stays, and does the job.
venv/bin/pip uninstall --quiet --yes onnxruntime
venv/bin/pip install --quiet onnxruntime-gpu==1.32.0
venv/bin/pip install --quiet --constraint "$checkout/requirements.lock" "$checkout"
ORT_DISABLE_TELEMETRY=1 venv/bin/python -c \
    'import onnxruntime; assert "CUDAExecutionProvider" in onnxruntime.get_available_providers()'
for target in cpu cuda; do # With no driver, listing CUDA's kernels must take nothing down.
    venv/bin/onnxfit convert example.onnx --precision fp16 --target $target
done
