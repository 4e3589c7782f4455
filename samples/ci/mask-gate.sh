#!/bin/sh
# Fails if the attention mask that your code saved breaks the rule for its layout.
# Usage: mask-gate.sh LAYOUT MASK.npy
set -eu
jz mask --segments "$1" --against "$2"
