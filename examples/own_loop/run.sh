#!/bin/sh
# Train with a loop of your own. Run it in an empty directory. Arguments are config overrides.
set -eu
python "$(dirname "$0")/train.py" "$@"
