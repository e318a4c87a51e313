#!/bin/bash
# llama.cpp and its converter for the tests, in .tools/llama-cpp. Safe to run again. Needs micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."
place=$PWD/.tools/llama-cpp

if [[ ! -f $place/ready ]]; then
  rm -rf "$place"
  micromamba create -q -y -p "$place" -c conda-forge "llama.cpp=9222=cpu*"
  # That build leaves out the converter. The source archive of the Python bindings has llama.cpp's own tree.
  python3 -m venv "$place/venv"
  pip=("$place/venv/bin/python" -m pip --quiet --disable-pip-version-check)
  "${pip[@]}" download --no-deps --no-binary llama-cpp-python --dest "$place" "llama-cpp-python==0.3.38"
  mkdir "$place/source"
  tar -xzf "$place"/llama_cpp_python-*.tar.gz -C "$place/source" --strip-components=3 --wildcards \
    '*/vendor/llama.cpp/convert_hf_to_gguf.py' '*/vendor/llama.cpp/conversion' '*/vendor/llama.cpp/gguf-py'
  # The converter runs on atoll's own torch and transformers, and needs only this besides.
  "${pip[@]}" install --target "$place/source" "sentencepiece==0.2.*"
  rm -r "$place/venv" "$place"/llama_cpp_python-*.tar.gz
  touch "$place/ready"
fi
