#!/bin/bash
set -eu
cd /app
echo hello >greeting.txt
