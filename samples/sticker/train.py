"""Train the bundled sticker model, one resumable stage at a time. README.md beside this file has the recipe."""

import argparse
from pathlib import Path

import torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("stage", choices=["vae", "transformer", "text", "decoder"])
parser.add_argument("run", type=Path, help="a folder for checkpoints, outside the repository")
parser.add_argument("--steps", type=int, required=True)
arguments = parser.parse_args()
arguments.run.mkdir(parents=True, exist_ok=True)
torch.set_flush_denormal(True)

if arguments.stage == "vae":
    from autoencoder import train_vae

    train_vae(arguments.run, arguments.steps)
elif arguments.stage == "text":
    from text_encoder import train_text_encoder
    from trainer import restored
    from transformer import Student

    codes = restored(Student(), arguments.run / "transformer.pt").features().detach()
    train_text_encoder(arguments.run, arguments.steps, codes)
elif arguments.stage == "transformer":
    from transformer import train_transformer

    train_transformer(arguments.run, arguments.steps)
else:
    from autoencoder import tune_decoder
    from transformer import recalled_latents

    tune_decoder(arguments.run, arguments.steps, recalled_latents(arguments.run))
