import numpy as np
import pytest

from tests.support import normal

IDS = np.int64([[3, 0, 5, 0], [0, 0, 0, 0], [1, 2, 0, 4]]), np.int64([[0, 2, 2, 1]])


def test_sparse_tensors(tf, same):
    table = normal(6, 2)

    def sparse(ids):
        s, kept = tf.sparse, tf.sparse.from_dense(ids)
        real = tf.cast(kept, tf.float32)
        return [
            *(
                tf.nn.safe_embedding_lookup_sparse(table, kept, combiner=c)
                for c in ("sum", "mean", "sqrtn")
            ),
            *(s.fill_empty_rows(kept, 9), s.reshape(kept, [-1, 2]), s.transpose(kept)),
            *(s.sparse_dense_matmul(real, table[:4]), s.add(real, tf.ones_like(ids, tf.float32))),
            *(real * tf.constant(table[:4, 0]), s.reduce_sum(real, 1), s.to_dense(kept, -1)),
            tf.math.bincount(kept, minlength=6, axis=-1),
            *(
                f(ids, ids[:, :2] + 1)
                for f in (tf.sets.union, tf.sets.intersection, tf.sets.difference)
            ),
        ]

    same(sparse, *([ids] for ids in IDS))


def test_ragged_tensors(tf, same):
    def ragged(ids):
        kept = tf.ragged.boolean_mask(ids, ids > 0)
        rows = tf.gather(normal(6, 2), kept)
        nested = tf.ragged.range(kept.values)
        nested = tf.RaggedTensor.from_row_splits(nested, kept.row_splits)
        by_ids = tf.RaggedTensor.from_value_rowids(kept.values, kept.value_rowids(), kept.nrows())
        doubled = tf.map_fn(
            lambda row: tf.concat([row, -row], 0),
            kept,
            fn_output_signature=tf.RaggedTensorSpec([None], tf.int64, 0),
        )
        return [
            *(each.to_tensor() for each in (kept, rows, nested, by_ids, doubled)),
            *(
                kept.to_tensor(7, shape=[None, 2]),
                rows.to_sparse(),
                nested.to_sparse(),
                kept[:, :1],
            ),
            *(tf.gather(nested, [0, 0]), tf.gather(rows, [[0], [0]]), tf.concat([kept, kept], 1)),
            *(tf.reduce_sum(rows, 1), tf.ragged.range(0.5, tf.cast(ids[0], tf.float32), 0.7)),
            tf.math.bincount(kept, minlength=6, axis=-1),
        ]

    same(ragged, *([ids] for ids in IDS))


@pytest.mark.parametrize("merge", [True, False])
def test_greedy_decoding(tf, same, merge):
    def decode(logits, lengths):
        return [tf.nn.ctc_greedy_decoder(logits, lengths, merge, blank) for blank in (None, 0)]

    samples = [normal(9, 3, 3), np.int32([9, 0, 5])], [normal(4, 1, 3), np.int32([4])]
    same(decode, *samples, dynamic=(0, 1))
