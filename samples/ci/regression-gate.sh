#!/bin/sh
# Fails at the first pond whose values differ from a stored trace. The first run stores that trace.
# Usage: regression-gate.sh GOOD.jsonl gen-text|gen-image ARGUMENT...
set -eu
[ $# -ge 2 ] || { sed -n 's/^# //p' "$0" >&2; exit 2; }
good=$1 command=$2
shift 2
now=$(mktemp)
trap 'rm -f "$now"' EXIT
jz trace --stats --log "$now" "$command" --seed 1 "$@" >/dev/null
[ -e "$good" ] || cat "$now" >"$good"
jz trace diff "$good" "$now"
