#!/bin/sh
# Draws a picture for each line. Run it again after any interruption, and it draws only the rows that are left.
# Usage: resumable-batch.sh PROMPTS FOLDER [GEN-IMAGE OPTION...]
set -eu
[ $# -ge 2 ] || { sed -n 's/^# //p' "$0" >&2; exit 2; }
prompts=$1 folder=$2
shift 2
jz gen-image --batch "$prompts" -o "$folder" --resume "$@"
