#!/bin/bash
(
  set -eux
  cd /app
  [ "$(cat totals.csv)" = $'east,58\nnorth,45\nwest,14' ]
)
echo $(($? == 0)) >/logs/verifier/reward.txt
