import numpy as np

from tests.support import normal

SAMPLES = [normal(6, 3), np.int32([0, 0, 2, 2, 2, 3])], [normal(3, 3), np.int32([1, 1, 2])]


def test_scattering_and_stitching(tf, same):
    def move(x, rows):
        count, places = tf.shape(x)[0], rows[:, None]
        backwards = tf.range(count)[::-1]
        parts = [tf.dynamic_partition(each, rows % 2, 2) for each in (tf.range(count), x)]
        updates = tf.tensor_scatter_nd_add, tf.tensor_scatter_nd_sub, tf.tensor_scatter_nd_max
        return [
            *(update(-x, places, x) for update in (*updates, tf.tensor_scatter_nd_min)),
            tf.tensor_scatter_nd_update(x, backwards[:, None], x),
            tf.tensor_scatter_nd_add(x, tf.stack([rows, rows % 3], 1), x[:, 0]),
            tf.raw_ops.TensorStridedSliceUpdate(
                input=x, begin=[1], end=[3], strides=[1], value=x[:2]
            ),
            *(
                parts,
                tf.dynamic_stitch(*parts),
                tf.math.invert_permutation(tf.roll(backwards, 1, 0)),
            ),
            *(tf.repeat(x, rows, 0), tf.boolean_mask(x, rows > 1), tf.sort(x, 0), tf.argsort(x)),
        ]

    same(move, *SAMPLES)


def test_searching_and_counting(tf, same):
    def count(x, rows):
        m, table = tf.math, tf.stack([rows, rows * 2])
        return [
            *(
                f(x, rows)
                for f in (
                    m.segment_sum,
                    m.segment_mean,
                    m.segment_max,
                    m.segment_min,
                    m.segment_prod,
                )
            ),
            *(m.unsorted_segment_mean(x, rows, 5), tf.unique_with_counts(rows[::-1])),
            *(m.bincount(rows), m.bincount(rows, x[:, 0], 2, 3), m.bincount(table, axis=-1)),
            m.bincount(table, minlength=4, maxlength=4, axis=-1, binary_output=True),
            *(tf.searchsorted(rows, [0, 2, 9], side) for side in ("left", "right")),
            *(
                tf.raw_ops.ListDiff(x=rows, y=[2]),
                tf.unravel_index(rows, [2, 2]),
                tf.shape_n([x, x[0]]),
            ),
            *(tf.ones_like(x), tf.size(x), tf.one_hot(rows, 3), tf.sequence_mask(rows)),
        ]

    same(count, *SAMPLES)
