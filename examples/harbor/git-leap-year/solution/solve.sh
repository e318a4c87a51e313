#!/bin/bash
set -eu
cd /app
sed -i 's/$1 % 4 == 0/$1 % 4 == 0 \&\& ($1 % 100 != 0 || $1 % 400 == 0)/' leap.sh
git commit -qam 'Apply the century rule'
