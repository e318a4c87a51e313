#!/bin/bash
(
  set -eux
  cd /app
  [ "$(stat -c %a keys/web.key)" = 600 ]
  [ "$(stat -c %a 'keys/old site/mail.key')" = 600 ]
  [ "$(stat -c %a keys/web.pub)" = 644 ]
)
echo $(($? == 0)) >/logs/verifier/reward.txt
