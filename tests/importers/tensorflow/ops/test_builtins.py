import numpy as np
import pytest

from onnxfit.errors import UnsupportedError
from onnxfit.importers.tflite import translate_tflite
from tests.support import normal, run


def test_a_tflite_file_may_hold_them_too(tf, tmp_path):
    function = tf.function(tf.math.erf).get_concrete_function(tf.TensorSpec([3]))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
    converter.target_spec.supported_ops = [tf.lite.OpsSet.SELECT_TF_OPS]
    (tmp_path / "erf.tflite").write_bytes(converter.convert())
    model, x = translate_tflite(tmp_path / "erf.tflite").model, normal(3)
    np.testing.assert_allclose(run(model, {"x": x})[0], tf.math.erf(x), rtol=1e-6)


def test_one_error_lists_every_missing_operator(tf, traced):
    with pytest.raises(UnsupportedError, match="lacks: Lu, Qr"):
        traced(lambda x: tf.linalg.lu(tf.linalg.qr(x)[0]), [3, 3])
