"""Assertions and measurements on Matplotlib figures."""

import itertools


def count_overlapping_labels(figure):
    figure.canvas.draw()
    boxes = [text.get_window_extent() for text in figure.axes[0].texts]
    assert all(figure.bbox.contains(*box.max) for box in boxes)
    return sum(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
