"""Train the sticker model, one resumable stage at a time. README.md beside this file has the recipe."""

import argparse
from pathlib import Path

import torch
from start import prepare
from text_stage import train_text_encoder
from trainer import DEFAULT_RUN
from transformer_stage import train_copying, train_transformer
from vae_stage import train_vae

STAGES = {"transformer": train_transformer, "vae": train_vae, "copying": train_copying, "text": train_text_encoder}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["prepare", *STAGES])
    parser.add_argument("--steps", type=int, help="the step to end at, counted from the stage's start")
    parser.add_argument("--run", type=Path, default=DEFAULT_RUN, help="the checkpoints' folder (default: %(default)s)")
    arguments = parser.parse_args()

    torch.set_flush_denormal(True)
    if arguments.stage == "prepare":
        prepare(arguments.run)
    elif arguments.steps is None:
        parser.error("this stage needs --steps")
    elif not (arguments.run / "start" / "knowledge.pt").exists():
        parser.error("run the stage `prepare` first")
    elif arguments.stage == "transformer" and (arguments.run / "drawings.pt").exists():
        parser.error("the stage `vae` has already fitted the decoder to this run's transformer, so start a new run")
    else:
        STAGES[arguments.stage](arguments.run, arguments.steps)


if __name__ == "__main__":
    main()
