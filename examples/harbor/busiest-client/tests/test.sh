#!/bin/bash
(
  set -eux
  cd /app
  [ "$(cat answer.txt)" = heron ]
)
echo $(($? == 0)) >/logs/verifier/reward.txt
