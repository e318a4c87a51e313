#!/bin/bash
# The whole pipeline, at small size: bash run.sh FOLDER [key=value ...]. Run again, it resumes. See docs/islands.md.
set -euo pipefail
: "${ATOLL_SECRET:?set it to a long random text: it signs the rewards and the event logs}"
here=$(dirname "$0") work=${1:?give a folder to work in}
[[ -d $work/tasks ]] || python "$here/tasks.py" "$work/tasks"
recipe=("$here/recipe.toml" "envs.0.tasks=$work/tasks/train" "${@:2}")

echo "== 1. Baseline rollouts, signed"
atoll train "${recipe[@]}" "out=$work/baseline" algorithm.lr=0 steps=4 eval= envs.0.hold_out=0

echo "== 2. Pretrain the critic on them"
[[ -d $work/critic ]] || atoll critic pretrain "${recipe[@]}" eval= envs.0.hold_out=0 \
  --episodes "$work/baseline" --out "$work/critic"

echo "== 3. SAO with compaction, on two islands"
atoll train "${recipe[@]}" "envs.0.eval_tasks=$work/tasks/held-out" "out=$work/trained" \
  "algorithm.critic.pretrained=$work/critic" islands.count=2 islands.interval=4 islands.transport=int4

echo "== 4. The gate"
atoll gate "$work/trained"

echo "== 5. The verdict, with matched held-out pass@1 to pass@4"
atoll report "$work/trained"
