"""Where the `jz` command starts."""

import gc

# CPython keeps its frames in blocks of 16 KB, and maps a new block at every call that crosses a block's end. Imports
# can cross one thousands of times. A frame of this many words gets a block of twice its size, whose other half then
# holds every later frame.
LARGE_FRAME_WORDS = 1 << 14


def main() -> None:
    # Imports and plans make many lasting objects, and sweeping them would be wasted time.
    gc.set_threshold(200_000)
    from jiuzhang_cli.cli import main as command

    command.main()


main.__code__ = main.__code__.replace(co_stacksize=LARGE_FRAME_WORDS)

if __name__ == "__main__":
    main()
