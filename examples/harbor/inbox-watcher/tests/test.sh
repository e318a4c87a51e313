#!/bin/bash
(
  set -eux
  cd /app
  name=$RANDOM.txt
  echo letter >"inbox/$name"
  for _ in {1..15}; do [ -e "done/$name" ] || sleep 0.2; done
  [ "$(cat "done/$name")" = letter ]
  [ ! -e "inbox/$name" ]
)
echo $(($? == 0)) >/logs/verifier/reward.txt
