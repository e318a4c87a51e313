#!/bin/bash
set -eu
cd /app
nohup bash -c 'while sleep 0.3; do mv inbox/* done/; done' >/dev/null 2>&1 &
