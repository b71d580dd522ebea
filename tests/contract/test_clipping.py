import numpy as np
import pytest


def gradients(*values):
    return [np.array(each, np.float32) for each in values]


def test_small_gradients_are_left_alone(clip):
    clipped, norm = clip(gradients([3.0], [0.0, 4.0]), 10.0)
    assert norm == pytest.approx(5.0)
    assert [each.tolist() for each in clipped] == [[3.0], [0.0, 4.0]]


@pytest.mark.parametrize("size", [1.0, 1e25, 5e37])
def test_clipping_cannot_overflow(clip, size):
    clipped, norm = clip(gradients([3 * size], [0.0, 4 * size]), 1.0)
    assert norm == pytest.approx(5 * size, rel=1e-4)
    np.testing.assert_allclose(np.concatenate(clipped), [0.6, 0.0, 0.8], rtol=1e-4)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_one_bad_element_does_not_spread(clip, bad):
    clipped, _ = clip(gradients([3.0], [bad, 4.0]), 1.0)
    np.testing.assert_allclose(np.concatenate(clipped), [0.6, bad, 0.8], rtol=1e-4)
