#!/bin/bash
set -eu
cd /app
git revert --no-edit "$(git log --format=%H -S'sort -n' -1)"
