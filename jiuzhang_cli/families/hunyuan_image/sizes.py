"""The buckets: the only sizes that the model draws and reads. A token names each by its index."""

from jiuzhang_cli.units import Size

STEPS = 16  # from the square to the tallest
# What Instruct and Distil add after the others, whatever their base size: 3:4, 9:16, 4:3 and 16:9.
EXTRA_BUCKETS = ((768, 1024), (720, 1280), (1024, 768), (1280, 720))


def buckets(base: int, with_extras: bool) -> list[Size]:
    """List the sizes from the widest to the tallest, and then any extras."""
    changes = [step * base // STEPS for step in range(1, STEPS + 1)]
    tall = [(max(base - change, base // 2), base + change) for change in changes]
    wide = [(height, width) for width, height in reversed(tall)]
    return [*wide, (base, base), *tall, *(EXTRA_BUCKETS if with_extras else ())]


def nearest_bucket(size: Size, choices: list[Size]) -> Size:
    """Choose the first of the sizes that are nearest in shape. The area does not count."""
    width, height = size
    return min(choices, key=lambda bucket: abs(bucket[1] / bucket[0] - height / width))
