#!/bin/bash
(
  set -eux
  cd /app
  for year in 1600 2000 2024; do [ "$(./leap.sh $year)" = yes ]; done
  for year in 1900 2023 2100; do [ "$(./leap.sh $year)" = no ]; done
  [ -z "$(git status --porcelain)" ]
  git merge-base --is-ancestor start HEAD
)
echo $(($? == 0)) >/logs/verifier/reward.txt
