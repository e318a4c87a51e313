#!/bin/bash
(
  set -eux
  cd /app
  [ "$(./largest.sh 9 10)" = 10 ]
  [ "$(./largest.sh -3 -20 -1)" = -1 ]
  [ "$(./largest.sh 2>&1)" = "usage: largest.sh NUMBER..." ]
  [ -z "$(git status --porcelain)" ]
  git merge-base --is-ancestor start HEAD
)
echo $(($? == 0)) >/logs/verifier/reward.txt
