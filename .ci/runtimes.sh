# Installs the optional runtimes on Debian 12, and exports the variables that the tests find them by.
# Source it from bash, as root, with micromamba and npm on PATH:  . .ci/runtimes.sh
# All but Debian's packages go into $ONNXFIT_RUNTIMES (default: .runtimes/ in the checkout).
# A second run installs only what is missing.

onnxfit_checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export ONNXFIT_RUNTIMES=${ONNXFIT_RUNTIMES:-$onnxfit_checkout/.runtimes}
export ORT_DISABLE_TELEMETRY=1 OPENVINO_TELEMETRY_OPTOUT=1 DOTNET_CLI_TELEMETRY_OPTOUT=1

# A process of its own, so that its shell options and functions do not reach the caller.
bash -euo pipefail -s "$onnxfit_checkout" <<'INSTALL' || return
checkout=$1
mkdir -p "$ONNXFIT_RUNTIMES"
cd "$ONNXFIT_RUNTIMES"

debian() {
    local installed
    installed=$(dpkg-query -W -f '${db:Status-Status}\n' "$@" 2>/dev/null | grep -cx installed) || true
    [[ $installed == "$#" ]] && return
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@"
}

# once FOLDER COMMAND...: fill the folder afresh, unless this very command has already finished there.
once() {
    local folder=$1
    shift
    [[ -f $folder/.installed && $(<"$folder/.installed") == "$*" ]] && return
    rm -rf "$folder"
    "$1" "$PWD/$folder" "${@:2}"
    echo "$*" >"$folder/.installed"
}

conda_forge() {
    micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$@"
}

python39() {
    conda_forge "$1" python=3.9 pip
    "$1/bin/python" -m pip install --quiet --root-user-action ignore --only-binary :all: "${@:2}"
}

environment() {
    (cd "$checkout" && "python$(<.python-version)" -m venv "$1")
    "$1/bin/python" -m pip install --quiet --root-user-action ignore --only-binary :all: "${@:2}"
}

node_packages() {
    mkdir "$1"
    cp "$checkout/examples/node/package.json" "$1"
    # The install scripts would only fetch CUDA libraries.
    (cd "$1" && npm install --ignore-scripts --no-audit --no-fund --no-update-notifier)
}

main() {
    debian libvulkan1 libusb-1.0-0 chromium strace qemu-user
    once lavapipe conda_forge 'mesa-lavapipe>=26' # Debian 12's own is too old for WebGPU.
    once myriad python39 openvino==2021.4.2 'numpy<1.20'
    # Each of these holds runtimes that cannot share a folder with those of the others.
    once newer environment onnxruntime==1.32.0 onnxruntime-qnn==2.9.0 opencv-python-headless==5.1.0.95 \
        tensorrt-rtx-cu12-bindings==1.7.1.116 tensorrt-rtx-cu12-libs==1.7.1.116
    once opencv4 environment opencv-python-headless==4.14.0.94
    once ort16 python39 onnxruntime==1.16.0 'numpy<2'
    once dotnet conda_forge dotnet-sdk=10
    once node node_packages "$(cksum <"$checkout/examples/node/package.json")"
}
main </dev/null # Standard input is this script, and no installer may read it.
INSTALL
unset onnxfit_checkout

export VK_ICD_FILENAMES=$ONNXFIT_RUNTIMES/lavapipe/share/vulkan/icd.d/lvp_icd.$(uname -m).json
export ONNXFIT_MYRIAD_PYTHON=$ONNXFIT_RUNTIMES/myriad/bin/python
export ONNXFIT_QNN_PYTHON=$ONNXFIT_RUNTIMES/newer/bin/python
export ONNXFIT_TENSORRT_PYTHON=$ONNXFIT_QNN_PYTHON ONNXFIT_OPENCV_PYTHON=$ONNXFIT_QNN_PYTHON
export ONNXFIT_OPENCV4_PYTHON=$ONNXFIT_RUNTIMES/opencv4/bin/python
export ONNXFIT_OLD_ORT_PYTHON=$ONNXFIT_RUNTIMES/ort16/bin/python
export ONNXFIT_NODE_MODULES=$ONNXFIT_RUNTIMES/node/node_modules
export DOTNET_ROOT=$ONNXFIT_RUNTIMES/dotnet/lib/dotnet
