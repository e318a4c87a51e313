#!/bin/bash
set -eu
cd /app
cd reports
tar -czf ../reports.tar.gz -- *.txt
rm -- *.txt
