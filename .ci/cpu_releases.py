"""Write the profiles of ONNX Runtime's releases: python .ci/cpu_releases.py PYTHON ...

Each Python has one release, newest first. A profile holds what differs from the one before it.
"""

import sys
from dataclasses import replace
from pathlib import Path

from onnxfit.targets import Profile, catalog, render_profile
from onnxfit.targets.installed import InstalledKernels, ask_child

PROVIDER = "CPUExecutionProvider"
FOLDS_IF_SINCE, TAKES_ANY_NORM_SINCE, LAST_WITH_FOUR_BITS = (1, 17), (1, 19), (1, 22)


def main(pythons: list[str]) -> None:
    newer, name = {}, None
    for python in pythons:
        facts = ask_child(PROVIDER, python)
        major, minor = map(int, facts["version"].split(".")[:2])
        release = f"{major}.{minor}"
        operators = dict(InstalledKernels(PROVIDER, {}, facts["kernels"]))
        changed = {key: [] for key in newer.keys() - operators.keys()}
        changed |= {key: each for key, each in operators.items() if each != newer.get(key)}
        listed = render_profile(replace(Profile("changed"), operators=changed))
        passes = ["ort-cpu"] + ["uint8-products"] * ((major, minor) < FOLDS_IF_SINCE)
        workarounds = ["norm-bias"] * ((major, minor) < TAKES_ANY_NORM_SINCE)
        head = [
            "# Written by .ci/cpu_releases.py.",
            "format = 2",
            f'name = "cpu@{release}"',
            f'extends = "{name}"' if name else SETTINGS,
            f'description = "The CPU provider of ONNX Runtime {release}"',
            f'release = "{release}"',
            f"passes = {passes}".replace("'", '"'),
            f"workarounds = {workarounds}".replace("'", '"'),
            *["four_bit_kernels = true"] * ((major, minor) == LAST_WITH_FOUR_BITS),
            f"max_opset = {facts['max_opset']}",
            f"max_ir_version = {facts['max_ir_version']}",
        ]
        text = "\n".join(head) + "\n" + "".join(listed.partition("\n\n")[1:])[1:]
        name, newer = f"cpu@{release}", operators
        Path(catalog.__file__).with_name("profiles").joinpath(
            "releases", f"{name}.toml"
        ).write_text(text)


SETTINGS = f"""runner = "onnxruntime"
provider = "{PROVIDER}"
prefers_float32 = true
expands_functions = true
widens_float16 = true
custom_operators = true"""

if __name__ == "__main__":
    main(sys.argv[1:])
