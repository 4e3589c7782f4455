#!/bin/sh
# Draws a picture for each line. Run it again after any interruption, and it draws only what is missing.
# Usage: resumable-batch.sh PROMPTS FOLDER [GEN-IMAGE OPTION...]
set -eu
prompts=$1 folder=$2
shift 2
jz gen-image --batch "$prompts" -o "$folder" --resume "$@"
