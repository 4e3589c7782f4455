#!/bin/sh
# Fails at the first pond whose values differ from a stored trace. The first run stores that trace.
# Usage: regression-gate.sh GOOD.jsonl gen-text|gen-image ARGUMENT...
set -eu
good=$1
shift
now=$(mktemp)
trap 'rm -f "$now"' EXIT
jz trace --stats --log "$now" "$@" --seed 1 >/dev/null
[ -e "$good" ] || cp "$now" "$good"
jz trace diff "$good" "$now"
