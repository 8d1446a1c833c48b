#!/bin/sh
# Train with a dataset from outside the package. Run it in an empty directory. Arguments go to `lidarpan train`.
set -eu
script_directory=$(dirname "$0")
export PYTHONPATH="$script_directory${PYTHONPATH:+:$PYTHONPATH}"
lidarpan train "$script_directory/config.yaml" --out run train.steps=200 "$@"
