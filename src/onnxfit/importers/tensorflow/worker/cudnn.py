"""cuDNN's recurrent operators, which Keras picks on a machine with a GPU, in ordinary ones.

They have no CPU kernel, so the reference runs this form too.
"""

from collections.abc import Iterable
from copy import deepcopy
from functools import partial
from typing import Any

import tensorflow as tf

from .scopes import Node, copy_node

_OPERATORS = ("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3")
_GATES = {b"lstm": 4, b"gru": 3, b"rnn_tanh": 1, b"rnn_relu": 1}


def replace_cudnn(nodes: Iterable[Node], library: dict[str, Any]) -> bool:
    """Make each such node call a new function, and say whether there were any."""
    nodes = [node for node in nodes if node.op in _OPERATORS]
    for node in nodes:
        if (complete := copy_node(node)).attr["input_mode"].s != b"linear_input":
            continue  # It is then listed as missing.
        traced = _function(complete)
        function = deepcopy(traced.function_def)
        names = "output", "output_h", "output_c"  # Functions refer to a node's results by name.
        for formal, name in zip(function.signature.output_arg, names, strict=True):
            function.ret[name] = function.ret.pop(formal.name)
            formal.name = name
        made = function, *traced.graph.as_graph_def().library.function
        library.update((each.signature.name, each) for each in made)
        node.op = function.signature.name
        node.ClearField("attr")
    return bool(nodes)


def _function(node: Node) -> Any:
    state = [None] * 3  # Only an LSTM's memory is more than a filler.
    shapes = state, state, state if node.attr["rnn_mode"].s == b"lstm" else None, [None]
    specs = [tf.TensorSpec(shape, node.attr["T"].type) for shape in shapes]
    specs += [tf.TensorSpec([None], tf.int32)] * (node.op == "CudnnRNNV3")
    settings = {
        "mode": node.attr["rnn_mode"].s,
        "directions": 2 if node.attr["direction"].s == b"bidirectional" else 1,
        "is_time_major": node.op != "CudnnRNNV3" or node.attr["time_major"].b,
    }
    return tf.function(partial(_layer, **settings), autograph=False).get_concrete_function(*specs)


def _layer(
    xs: Any,
    hidden: Any,
    memory: Any,
    parameters: Any,
    lengths: Any = None,
    *,
    mode: bytes,
    directions: int,
    is_time_major: bool,
) -> list[Any]:
    """One layer. Its parameters are each direction's two matrices, then each one's two biases."""

    def swap(value: Any) -> Any:
        return value if is_time_major else tf.transpose(value, [1, 0, 2])

    xs, states = swap(xs), [swap(hidden), *([swap(memory)] if mode == b"lstm" else [])]
    depth, units = tf.shape(xs)[2], tf.shape(hidden)[2]
    rows = _GATES[mode] * units
    sizes = [rows * depth, rows * units] * directions + [rows, rows] * directions
    parts = tf.split(parameters, sizes)  # With more layers the sizes do not add up, which fails.
    times = tf.range(tf.shape(xs)[0])[:, None, None]
    kept = None if lengths is None else times < lengths[:, None]
    runs = []
    for at in range(directions):
        matrices = [tf.reshape(part, [rows, -1]) for part in parts[2 * at : 2 * at + 2]]
        step = partial(_step, mode, matrices, parts[2 * (directions + at) :][:2])
        runs.append(_run(step, xs, kept, [state[at] for state in states], is_backward=at == 1))
    last = [swap(tf.stack(each)) for each in zip(*(state for _, state in runs), strict=True)]
    return [swap(tf.concat([ys for ys, _ in runs], 2)), *last, memory][:3]


def _run(step: Any, xs: Any, kept: Any, state: list[Any], is_backward: bool) -> tuple[Any, Any]:
    """Past its length a sequence gives zeros, and keeps its state."""

    def turned(value: Any) -> Any:
        return tf.reverse(value, [0]) if is_backward and value is not None else value

    def body(time: Any, outputs: Any, *old: Any) -> list[Any]:
        y, *_ = new = step(tf.gather(xs, time), *old)
        if kept is not None:
            mask = tf.gather(kept, time)
            y = tf.where(mask, y, tf.zeros_like(y))
            new = [tf.where(mask, *pair) for pair in zip(new, old, strict=True)]
        return [time + 1, outputs.write(time, y), *new]

    count, xs, kept = tf.shape(xs)[0], turned(xs), turned(kept)
    start = [0, tf.TensorArray(xs.dtype, count), *state]
    _, outputs, *last = tf.while_loop(lambda time, *_: time < count, body, start)
    return turned(outputs.stack()), last


def _step(mode: bytes, matrices: list[Any], biases: list[Any], x: Any, *state: Any) -> list[Any]:
    fed, past = (
        tf.matmul(value, matrix, transpose_b=True) + bias
        for value, matrix, bias in zip((x, state[0]), matrices, biases, strict=True)
    )
    if mode == b"lstm":
        i, f, c, o = tf.split(fed + past, 4, 1)
        memory = tf.sigmoid(f) * state[1] + tf.sigmoid(i) * tf.tanh(c)
        return [tf.sigmoid(o) * tf.tanh(memory), memory]
    if mode == b"gru":
        (xr, xz, xn), (hr, hz, hn) = tf.split(fed, 3, 1), tf.split(past, 3, 1)
        keep, news = tf.sigmoid(xz + hz), tf.tanh(xn + tf.sigmoid(xr + hr) * hn)
        return [keep * state[0] + (1 - keep) * news]
    return [(tf.tanh if mode == b"rnn_tanh" else tf.nn.relu)(fed + past)]
