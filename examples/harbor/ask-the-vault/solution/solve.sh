#!/bin/bash
set -eu
cd /app
cat </dev/tcp/vault/7000 >code.txt
