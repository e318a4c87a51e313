#!/bin/bash
(
  set -eux
  cd /app
  [ "$(tar -tzf reports.tar.gz | sort | xargs)" = "april.txt may.txt" ]
  [ "$(tar -xzOf reports.tar.gz may.txt)" = "May was dry." ]
  [ "$(ls reports)" = index.csv ]
)
echo $(($? == 0)) >/logs/verifier/reward.txt
