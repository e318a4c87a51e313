#!/bin/bash
(
  set -eux
  cd /app
  [ "$(cat greeting.txt)" = hello ]
)
echo $(($? == 0)) >/logs/verifier/reward.txt
