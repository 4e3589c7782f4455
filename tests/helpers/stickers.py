"""Reading the places, colours and outlines in a sticker's pixels."""

import numpy as np

QUARTERS = {"top left": (0, 0), "top right": (0, 64), "bottom left": (64, 0), "bottom right": (64, 64)}
PLACES = QUARTERS | {"left": (32, 0), "right": (32, 64), "top": (0, 32), "bottom": (64, 32)}


def at(picture, place):
    top, left = PLACES[place]
    return picture[top : top + 64, left : left + 64]


def colour(picture):
    """Give the median colour of the opaque pixels."""
    return np.median(picture[picture[..., 3] > 200][:, :3], axis=0)


def same_outline(first, second):
    first, second = (picture[..., 3] > 128 for picture in (first, second))
    return (first & second).sum() > 0.85 * (first | second).sum()
