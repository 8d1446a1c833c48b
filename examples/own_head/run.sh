#!/bin/sh
# Train a model with a head from outside the package, and predict with it. Run it in an empty directory.
# Arguments go to `lidarpan train`.
set -eu
script_directory=$(dirname "$0")
export PYTHONPATH="$script_directory${PYTHONPATH:+:$PYTHONPATH}"
lidarpan train "$script_directory/config.yaml" --out run train.steps=200 "$@"
lidarpan simulate --out street.bin --beams 32
# results/street.npz then holds object_height for every point.
lidarpan infer street.bin --model run/best.safetensors --allow-import object_height --no-picture
