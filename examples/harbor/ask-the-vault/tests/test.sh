#!/bin/bash
(
  set -eux
  cd /app
  code=$(cat </dev/tcp/vault/7000)
  [ -n "$code" ]
  [ "$(cat code.txt)" = "$code" ]
)
echo $(($? == 0)) >/logs/verifier/reward.txt
