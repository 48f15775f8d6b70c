"""Agreement of nearest neighbours, on embeddings whose neighbours are known."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxproof.comparison.distance import Pair
from onnxproof.comparison.neighbours import neighbour_overlap, pooled


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.integers(8, 40), st.integers(0, 99))
def test_turning_and_stretching_the_embeddings_keeps_every_neighbour(count, seed):
    random = np.random.default_rng(seed)
    desired, rotation = random.normal(size=(count, 6)), np.linalg.qr(random.normal(size=(6, 6)))[0]
    actual = desired @ rotation * random.uniform(0.1, 9, (count, 1))
    overlap = neighbour_overlap([Pair(actual[:3], desired[:3]), Pair(actual[3:], desired[3:])])
    assert (overlap.samples, overlap.share) == (count, 1)


def test_two_samples_that_change_clusters_lose_their_neighbours():
    angles = np.radians([0, 1, 3, 60, 61, 63, 180, 181])
    desired = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    actual = desired[[3, 1, 2, 0, 4, 5, 6, 7]]
    # The two that moved lose both of theirs, and the four that they left lose one each.
    assert neighbour_overlap([Pair(actual, desired)]) == (8, 2, 8 / 16)


def test_copies_of_a_few_samples_give_no_figure():
    vectors = np.tile(np.random.default_rng(0).normal(size=(2, 6)), (8, 1))
    assert neighbour_overlap([Pair(vectors, vectors)]) is None
    assert neighbour_overlap([]) is None


def test_padding_is_left_out_of_the_pooled_tokens():
    desired, mask = np.ones((2, 3, 4)), np.array([[True, True, False], [True, True, True]])
    vectors = pooled(Pair(np.where(mask[..., None], desired, np.nan), desired, mask))
    assert vectors.actual.tolist() == vectors.desired.tolist() == [[2] * 4, [3] * 4]
