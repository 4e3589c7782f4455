"""Where the `jz` command starts."""

import gc


def main() -> None:
    # Imports and plans make many lasting objects, and sweeping them would be wasted time.
    gc.set_threshold(200_000)
    from jiuzhang_cli.cli import main as command

    command.main()


if __name__ == "__main__":
    main()
