"""Random graphs over ``float[B,L,8]``, in which both B and L are dynamic."""

import re

import numpy as np
from hypothesis import strategies as st

from tests.support import proto

WIDTH = 8

# In each step, x and z are earlier values, y is the result, and $ makes a name its own.
LAYERS = {
    "dense": "$p = MatMul(x, $matrix) y = Add($p, $vector)",
    "conv": """$t = Transpose<perm=[0,2,1]>(x) $c = Conv<pads=[1,1]>($t, $kernel, $vector)
        y = Transpose<perm=[0,2,1]>($c)""",
    "layer norm": "y = LayerNormalization(x, $gain, $vector)",
    "rms norm": """$s = Pow(x, two) $m = ReduceMean($s, last) $e = Add($m, epsilon) $r = Sqrt($e)
        $u = Div(x, $r) y = Mul($u, $gain)""",
    "attention": """$k = Transpose<perm=[0,2,1]>(z) $s = MatMul(x, $k) $q = Mul($s, tenth)
        $p = Softmax($q) y = MatMul($p, z)""",
    "residual": "y = Add(x, z)",
    "gate": "$s = Sigmoid(z) y = Mul(x, $s)",
    "mean over time": "$m = ReduceMean(z, time) y = Add(x, $m)",
    "sum over time": """$s = ReduceSum(z, time) $n = Shape<start=1,end=2>(z) $f = Cast<to=1>($n)
        $m = Div($s, $f) y = Add(x, $m)""",
    "affine": "$m = Mul(x, $gain) y = Add($m, $vector)",
    **{name: f"y = {name}(x)" for name in ("Relu", "Tanh", "Gelu", "LeakyRelu", "HardSwish")},
}
_UNARY = """Abs Neg Exp Erf Sin Cos Atan Elu Selu Celu Softplus Softsign Mish HardSigmoid Sigmoid
    Softmax LogSoftmax Floor Ceil Round Sign Reciprocal Sqrt Log LpNormalization"""
OTHERS = {
    **{name: f"y = {name}(x)" for name in _UNARY.split()},
    **{name: f"y = {name}(x, z)" for name in ("Sub", "Mul", "Div", "Max", "Min", "Mean")},
    "square": "y = Mul(x, x)",
    "cube": "y = Pow(x, three)",
    "clip": "y = Clip(x, tenth, three)",
    "prelu": "y = PRelu(x, $vector)",
    "where": "$c = Less(x, z) y = Where($c, x, $vector)",
    "softmax over time": "$p = Softmax<axis=1>(x) $k = Transpose<perm=[0,2,1]>(z)"
    " $s = MatMul($p, $k) y = MatMul($s, z)",
    "rotate": "$a, $b = Split<axis=2,num_outputs=2>(x) $n = Neg($b) y = Concat<axis=2>($n, $a)",
    "shuffle": "y = Gather<axis=2>(x, order)",
    "repeat a channel": "y = Gather<axis=2>(x, same)",
    "shift": "$s = Slice(x, time, end, last) y = Pad($s, pads, three)",
    "heads": """$h = Reshape(x, heads) $t = Transpose<perm=[0,1,3,2]>($h) $m = Mul($t, $pair)
        y = Reshape($m, merged)""",
    "sum of channels": "$s = ReduceSum(x, last) y = Add($s, z)",
    "running sum": "y = CumSum(x, one)",
    "pool": """$t = Transpose<perm=[0,2,1]>(x)
        $c = AveragePool<kernel_shape=[3],pads=[1,1],count_include_pad=1>($t)
        y = Transpose<perm=[0,2,1]>($c)""",
    "instance norm": """$t = Transpose<perm=[0,2,1]>(x)
        $c = InstanceNormalization($t, $gain, $vector)
        y = Transpose<perm=[0,2,1]>($c)""",
}
_CONSTANTS = {
    **{k: np.float32(v) for k, v in {"two": 2, "three": 3, "tenth": 0.1, "epsilon": 1e-6}.items()},
    "last": [-1],
    "time": [1],
    "end": [WIDTH],
    "one": 1,
    "pads": [0, 0, 1, 0, 0, 0],
    "order": [3, 0, 7, 1, 6, 2, 5, 4],
    "same": [2] * WIDTH,
    "heads": [0, 0, 2, 4],
    "merged": [0, 0, WIDTH],
}


def steps(kinds, least=1, most=6):
    """Draw each step's kind, and which earlier value is its second operand."""
    step = st.tuples(st.sampled_from(sorted(kinds)), st.integers(0, 3))
    return st.lists(step, min_size=least, max_size=most)


def build(chosen, seed, *, shows_all=False):
    rng, lines, weights = np.random.default_rng(seed), [], dict(_CONSTANTS)
    for at, (kind, back) in enumerate(chosen):
        names = {"x": f"v{at}", "z": f"v{max(at - back, 0)}", "y": f"v{at + 1}"}
        text = re.sub(r"\b[xyz]\b", lambda found, n=names: n[found[0]], (LAYERS | OTHERS)[kind])
        lines.append(text.replace("$", f"s{at}"))
        drawn = {
            "matrix": rng.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)),
            "kernel": rng.normal(0, (3 * WIDTH) ** -0.5, (WIDTH, WIDTH, 3)),
            "vector": rng.normal(0, 0.5, WIDTH),
            "gain": rng.uniform(0.5, 2, WIDTH) * rng.choice([-1, 1], WIDTH),
            "pair": rng.normal(0, 2, 2),
        }
        weights |= {f"s{at}{name}": array.astype(np.float32) for name, array in drawn.items()}
    body, first = " ".join(lines), 1 if shows_all else len(chosen)
    outputs = ", ".join(f"float[B,L,{WIDTH}] v{at}" for at in range(first, len(chosen) + 1))
    used = {name: each for name, each in weights.items() if re.search(rf"\b{name}\b", body)}
    return proto(f"(float[B,L,{WIDTH}] v0) => ({outputs}) {{ {body} }}", used, opset=20)
