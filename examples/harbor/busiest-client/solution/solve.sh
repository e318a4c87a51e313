#!/bin/bash
set -eu
cd /app
awk '$3 >= 500 {print $1}' requests.txt | sort | uniq -c | sort -rn | awk 'NR == 1 {print $2}' >answer.txt
