"""Gathering the pixels under a convolution's kernel, which turns it into a matrix product."""

from jiuzhang_cli.backends.cpu.compiled.arguments import Patches
from jiuzhang_cli.backends.cpu.compiled.scalars import read, write


def gather(start: int, end: int, a: Patches, scratch: int) -> None:
    """Gather the patches of a 3x3 kernel with a stride of 2.

    An item is a pixel of the output, whose patch is ordered as a weight is.
    """
    for item in range(start, end):
        pixel = a.first_pixel + item
        picture = pixel // a.out_width // a.out_height
        top = 2 * (pixel // a.out_width % a.out_height) - a.padding
        left = 2 * (pixel % a.out_width) - a.padding
        for tap in range(9):
            y = top + tap // 3
            x = left + tap % 3
            is_inside = 0 <= y < a.height and 0 <= x < a.width
            source = a.x + 4 * ((picture * a.height + y) * a.width + x) * a.channels
            target = a.out + 4 * (9 * item * a.channels + tap)
            for channel in range(a.channels):
                write(target, 9 * channel, read(source, channel) if is_inside else 0)
