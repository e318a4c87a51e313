#!/bin/bash
set -eu
git init -q -b main
git config user.name example
git config user.email example@example.invalid
cat >largest.sh <<'END'
#!/bin/bash
# Print the largest of the arguments.
set -u

printf '%s\n' "$@" | sort -n | tail -1
END
chmod +x largest.sh
git add .
git commit -qm 'Find the largest number'
sed -i 's/sort -n/sort/' largest.sh
git commit -qam 'Tidy up'
sed -i '2a (($#)) || { echo "usage: largest.sh NUMBER..." >\&2; exit 2; }' largest.sh
git commit -qam 'Explain the usage'
git tag start
