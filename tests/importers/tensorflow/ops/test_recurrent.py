import pytest

from tests.support import normal

STATE = {"cs_prev": normal(2, 4), "h_prev": normal(2, 4, seed=1)}
WEIGHTS = {"w": normal(7, 16), "b": normal(16), **{f"wc{g}": normal(4, seed=ord(g)) for g in "ifo"}}


@pytest.mark.parametrize("peephole", [False, True])
@pytest.mark.parametrize(
    ("name", "settings"), [("BlockLSTM", {"forget_bias": 0.5}), ("BlockLSTMV2", {})]
)
def test_a_block_lstm(tf, same, name, settings, peephole):
    def layer(x, count, clip):
        given = {**STATE, **WEIGHTS, **settings, "use_peephole": peephole, "cell_clip": clip}
        return getattr(tf.raw_ops, name)(seq_len_max=count, x=x, **given)

    samples = [normal(5, 2, 3)], [normal(7, 2, 3)]
    assert same(lambda x: layer(x, 4, -1.0).h, *samples).operators["LSTM"] == 1
    same(lambda x: layer(x, tf.shape(x, tf.int64)[0], 0.8), *samples)


def test_block_cells(tf, same):
    def cells(x):
        gru = {"w_ru": normal(7, 8), "w_c": normal(7, 4), "b_ru": normal(8), "b_c": normal(4)}
        return [
            tf.raw_ops.LSTMBlockCell(x=x, use_peephole=True, **STATE, **WEIGHTS),
            tf.raw_ops.GRUBlockCell(x=x, h_prev=STATE["h_prev"], **gru),
        ]

    same(cells, [normal(2, 3)], dynamic=())
