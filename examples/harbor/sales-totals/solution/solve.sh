#!/bin/bash
set -eu
cd /app
awk -F, 'NR > 1 {sum[$1] += $2 * $3} END {for (region in sum) print region "," sum[region]}' sales.csv | sort >totals.csv
