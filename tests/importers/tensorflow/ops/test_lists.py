import numpy as np

from tests.support import normal


def test_tensor_lists(tf, traced):
    def lists(x):
        def fill(array, count):
            def step(index, items):
                return index + 1, items.write(index, x[index] * 2)

            return tf.while_loop(lambda index, _: index < count, step, (0, array))[1]

        count = tf.shape(x)[0]
        grown = fill(
            tf.TensorArray(tf.float32, 0, dynamic_size=True, clear_after_read=False), count
        )
        return [
            tf.TensorArray(tf.float32, count, element_shape=[1, None]).unstack(x[:, None]).concat(),
            tf.map_fn(lambda row: row - tf.reduce_max(row), x),
            tf.scan(lambda total, row: total * 0.5 + row, x, reverse=True),
            fill(tf.TensorArray(tf.float32, count), count - 1).stack(),
            *(grown.stack(), grown.size(), grown.gather([1, 0]), grown.read(1)),
            tf.TensorArray(tf.float32, count).scatter(tf.range(count)[::-1], x).stack(),
        ]

    result = traced(lists, [None, None])
    for x in (normal(2, 3), normal(5, 1)):
        result.assert_gives(lists(x), x)


def test_list_operators_that_no_tensor_array_uses(tf, traced):
    def lists(x):
        raw, floats = tf.raw_ops, {"element_dtype": tf.float32, "element_shape": -1}
        items = raw.EmptyTensorList(max_num_elements=-1, **floats)
        for row in (x[0], x[1], x[0] * 2):
            items = raw.TensorListPushBack(input_handle=items, tensor=row)
        rest, last = raw.TensorListPopBack(input_handle=items, **floats)
        longer = raw.TensorListResize(input_handle=rest, size=4)
        spread = raw.TensorListScatterV2(tensor=x, indices=[3, 1], element_shape=-1, num_elements=5)
        return [last, *(raw.TensorListStack(input_handle=h, **floats) for h in (longer, spread))]

    traced(lists, [2, None]).assert_gives(lists(normal(2, 3)), normal(2, 3))


def test_items_may_differ_in_length(tf, same):
    def prefixes(x):
        def step(index, fixed, grown):
            return index + 1, fixed.write(index, x[: index + 1]), grown.write(index, x[index:])

        count, loose = tf.shape(x)[0], {"infer_shape": False, "clear_after_read": False}
        fixed = tf.TensorArray(tf.float32, count, **loose)
        grown = tf.TensorArray(tf.float32, 0, dynamic_size=True, **loose)
        _, *arrays = tf.while_loop(lambda index, *_: index < count, step, (0, fixed, grown))
        return [[array.concat(), array.read(1), array.size()] for array in arrays]

    same(prefixes, [normal(3, 2)], [normal(5, 2)])


def test_a_mapped_function_writes_each_result_once(tf, traced):
    result = traced(lambda x: tf.map_fn(tf.math.cumsum, x), [None, None])
    assert (result.operators["Loop"], result.operators["ScatterND"]) == (1, 0)
    result.assert_gives(np.cumsum(normal(3, 4), 1), normal(3, 4))
