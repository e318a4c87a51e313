#!/bin/bash
set -eu
cd /app
find keys -name '*.key' -exec chmod 600 {} +
