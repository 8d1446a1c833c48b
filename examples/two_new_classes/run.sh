#!/bin/sh
# Fine-tune the starter on a `folder` dataset with two new classes, and score it. Run it in an empty directory.
# Arguments go to `lidarpan train`.
set -eu
python "$(dirname "$0")/make_data.py"
lidarpan train finetune --init starter --data my_data --out run train.steps=200 train.validations=1 "$@"
lidarpan evaluate --data my_data --model run/best.safetensors --json scores.json
