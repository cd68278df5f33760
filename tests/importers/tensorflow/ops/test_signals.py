import numpy as np
import pytest

from tests.support import normal


@pytest.mark.parametrize("shape", [[2, 4, 6, 10], [None, None, None, None]])
def test_fourier_transforms(tf, traced, shape):
    def transforms(x, y):
        z, signal = tf.complex(x, y), tf.signal
        complex_ones = signal.fft, signal.ifft, signal.fft2d, signal.ifft2d, signal.fft3d
        return [
            *(transform(z) for transform in (*complex_ones, signal.ifft3d)),
            *(signal.rfft(x, [length]) for length in (7, 16)),
            *(signal.irfft(z, [length]) for length in (9, 18, 32)),
            signal.rfft(x),
            signal.irfft(z),
            signal.rfft2d(x),
            signal.rfft3d(x),
            signal.irfft2d(signal.rfft2d(x) * z[..., :6]),
            signal.irfft3d(signal.rfft3d(x)),
        ]

    arrays = normal(2, 4, 6, 10), normal(2, 4, 6, 10, seed=1)
    traced(transforms, shape, shape).assert_gives(transforms(*arrays), *arrays)


def test_a_spectrogram_and_its_inverse(tf, traced):
    def filtered(audio):
        spectrum = tf.signal.stft(audio, 32, 8)
        phase = tf.exp(1j * tf.cast(tf.math.angle(spectrum), tf.complex64))
        return tf.signal.inverse_stft(tf.cast(tf.abs(spectrum) ** 0.5, tf.complex64) * phase, 32, 8)

    result = traced(filtered, [None, None])
    for audio in (normal(1, 64), normal(2, 100)):
        result.assert_gives(filtered(audio), audio)


def test_complex_arithmetic(tf, traced):
    def arithmetic(x, y):
        z, w = tf.complex(x, y), tf.complex(y + 1, 2.0)
        return [
            *(z + w, z - w, z * w, z / w, -z, tf.math.conj(z), tf.square(z), tf.sqrt(z)),
            *(tf.exp(z), tf.math.log(z), tf.abs(z), tf.math.angle(z), tf.math.imag(z * z)),
            *(tf.matmul(z, w, adjoint_b=True), tf.linalg.adjoint(z), tf.reduce_sum(z, -1)),
            *(tf.concat([z, w], -1), tf.stack([z, w], -1), tf.gather(z, [2, 0], axis=-1)),
            *(tf.pad(z, [[0, 1], [1, 0]]), tf.reshape(z, [-1]), z[..., None, ::-1]),
        ]

    arrays = normal(2, 3), normal(2, 3, seed=1)
    traced(arithmetic, [None, 3], [None, 3]).assert_gives(arithmetic(*arrays), *arrays)


@pytest.mark.parametrize("window", [200, 256])
def test_the_features_of_a_keyword_spotter(tf, same, window):
    def features(audio, rate):
        settings = {"input": audio, "window_size": window, "stride": 90}
        power = tf.raw_ops.AudioSpectrogram(**settings, magnitude_squared=True)
        return [
            tf.raw_ops.AudioSpectrogram(**settings),
            tf.raw_ops.Mfcc(spectrogram=power, sample_rate=16000, dct_coefficient_count=10),
            tf.raw_ops.Mfcc(
                spectrogram=power,
                sample_rate=rate,
                lower_frequency_limit=300,
                filterbank_channel_count=20,
            ),
        ]

    same(
        features,
        *(
            [normal(n, 2), np.array(rate, np.int32)]
            for n, rate in ((900, 8000), (400, 11025), (400, 7000))
        ),
    )
