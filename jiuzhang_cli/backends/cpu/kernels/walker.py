"""The loop that every thread runs over a program's matrix. `program.py` describes the matrix."""

from jiuzhang_cli.backends.cpu.encoding import Opcode
from jiuzhang_cli.backends.cpu.kernels import norms, rowwise
from jiuzhang_cli.backends.cpu.kernels.attention import cached_attention
from jiuzhang_cli.backends.cpu.kernels.linear import linear
from jiuzhang_cli.backends.cpu.kernels.quantised import unpack
from jiuzhang_cli.backends.cpu.kernels.quantiser import quantise
from jiuzhang_cli.backends.cpu.kernels.scalars import increment, pause, shared_word, word, yield_core
from jiuzhang_cli.backends.cpu.kernels.vectors import prefetch
from jiuzhang_cli.backends.cpu.kernels.wide_attention import wide_attention
from jiuzhang_cli.backends.cpu.kernels.wide_linear import block_rows, wide_linear
from jiuzhang_cli.backends.cpu.kernels.winograd import winograd_input, winograd_product
from jiuzhang_cli.backends.cpu.program import (
    ARGUMENT_WORDS,
    DONE,
    DRAWN,
    HEADER_WORDS,
    JOINED,
    ROW_WORDS,
    SCRATCH,
    SCRATCH_BYTES,
    TOTAL,
)

# A wait longer than this means that the awaited thread has lost its core, perhaps to this one.
SPINS = 2000
FETCHED_WHILE_WAITING = 256 << 10


def walk(program: int) -> None:
    row = program + 8 * HEADER_WORDS
    scratch = word(program, SCRATCH) + increment(program, JOINED) * SCRATCH_BYTES
    while True:
        chunk = increment(program, DRAWN)
        if chunk >= word(program, TOTAL):
            return
        while chunk >= word(row, 2) + word(row, 3):
            row += 8 * ROW_WORDS
        opcode, items, first, chunks, needed = word(row, 0), word(row, 1), word(row, 2), word(row, 3), word(row, 4)
        start, end, arguments = (
            items * (chunk - first) // chunks,
            items * (chunk - first + 1) // chunks,
            row + 8 * (ROW_WORDS - ARGUMENT_WORDS),
        )
        spins, ahead = 0, word(row, 5) + start * word(row, 6)
        fetch_end = ahead + min((end - start) * word(row, 6), FETCHED_WHILE_WAITING)
        while shared_word(program, DONE) < needed:
            if ahead < fetch_end:
                for line in range(0, 1024, 64):
                    prefetch(ahead + line)
                ahead += 1024
                continue
            spins += 1
            pause()
            if spins > SPINS:
                yield_core()
        if opcode == Opcode.LINEAR:
            linear(start, end, arguments, scratch)
        elif opcode == Opcode.ATTENTION:
            cached_attention(start, end, arguments)
        elif opcode == Opcode.RMS_NORM:
            rowwise.rms_norm(start, end, arguments)
        elif opcode == Opcode.ROPE:
            rowwise.rope(start, end, arguments)
        elif opcode == Opcode.UPDATE_CACHE:
            rowwise.update_cache(start, end, arguments)
        elif opcode == Opcode.EMBEDDING:
            rowwise.embedding(start, end, arguments)
        elif opcode == Opcode.SINUSOIDS:
            rowwise.sinusoids(start, end, arguments)
        elif opcode == Opcode.WINOGRAD_INPUT:
            winograd_input(start, end, arguments)
        elif opcode == Opcode.WINOGRAD_PRODUCT:
            winograd_product(start, end, arguments, scratch)
        elif opcode == Opcode.WIDE_ATTENTION:
            wide_attention(start, end, arguments, scratch)
        elif opcode == Opcode.GROUP_MOMENTS:
            norms.group_moments(start, end, arguments)
        elif opcode == Opcode.GROUP_SCALES:
            norms.group_scales(start, end, arguments)
        elif opcode == Opcode.GROUP_APPLY:
            norms.group_apply(start, end, arguments)
        elif opcode == Opcode.LAYER_NORM:
            norms.layer_norm(start, end, arguments)
        elif opcode == Opcode.UNPACK:
            unpack(start, end, arguments)
        elif opcode == Opcode.QUANTISE:
            quantise(start, end, arguments, scratch)
        elif opcode == Opcode.BLOCK_ROWS:
            block_rows(start, end, arguments)
        elif opcode == Opcode.WIDE_LINEAR:
            wide_linear(start, end, arguments, scratch)
        else:
            rowwise.copy(start, end, arguments)
        increment(program, DONE)
