"""Pictures and colour profiles for tests."""

import struct
from itertools import product

import numpy as np
from PIL import Image

D50 = struct.pack(">3i", 63190, 65536, 54061)


def picture(width, height, mode="RGBA", seed=0):
    blots = np.random.default_rng(seed).integers(0, 256, (5, 5, 4), dtype=np.uint8)
    return Image.fromarray(blots).resize((width, height), Image.Resampling.BICUBIC).convert(mode)


def icc_profile(device_class, space, connection_space, name, tag):
    """Make a version 2 profile with one tag."""
    start = 128 + 4 + 12
    header = struct.pack(">I4xI", start + len(tag), 0x02100000) + device_class + space + connection_space
    header += bytes(12) + b"acsp" + bytes(28) + D50
    return header.ljust(128, b"\0") + struct.pack(">I4sII", 1, name, start, len(tag)) + tag


def linear_grey_profile():
    """Its values are proportional to light."""
    return icc_profile(b"mntr", b"GRAY", b"XYZ ", b"kTRC", b"curv" + bytes(8))


def grey_inks_profile():
    """Describe a press with white paper, true black, and other inks that are a grey of lightness 60."""
    identity = struct.pack(">9i", 65536, 0, 0, 0, 65536, 0, 0, 0, 65536)
    straight = bytes(range(256))
    table = b""
    for *colours, black in product((0, 1), repeat=4):
        lightness = 0 if black else 153 if any(colours) else 255
        table += bytes([lightness, 128, 128])
    tag = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + identity + straight * 4 + table + straight * 3
    return icc_profile(b"prtr", b"CMYK", b"Lab ", b"A2B0", tag)
