#!/bin/sh
# Fails unless a request fits a budget with all its weights resident, which is its full speed. It needs no weights.
# Usage: fit-gate.sh BUDGET gen-text|gen-image ARGUMENT...
set -eu
[ $# -ge 2 ] || { sed -n 's/^# //p' "$0" >&2; exit 2; }
budget=$1
shift
summary=$(jz trace --dry-run --json "$@" --max-memory "$budget")
printf '%s' "$summary" | python3 -c '
import json, sys
summary = json.load(sys.stdin)
print("Peak {:.0f} MB, {}.".format(summary["peak_bytes"] / 1e6, summary["residency"]))
sys.exit(summary["residency"] != "resident")'
