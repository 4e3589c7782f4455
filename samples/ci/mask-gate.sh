#!/bin/sh
# Fails if the attention mask that your code saved breaks the rule for its layout.
# Usage: mask-gate.sh LAYOUT MASK.npy
set -eu
[ $# -ge 2 ] || { sed -n 's/^# //p' "$0" >&2; exit 2; }
jz mask --segments "$1" --against "$2"
