#!/bin/sh
# Turns a note about a pond, on stdin, into JSON that fits a schema. The model never sees the schema, so it is told.
# Usage: extract-json.sh [GEN-TEXT OPTION...] < NOTE
set -eu
jz gen-text --schema "$(dirname "$0")/../pond.schema.json" "$@" \
    --system 'From the note, give the name of the pond, its depth_metres and whether it is frozen, as JSON.'
