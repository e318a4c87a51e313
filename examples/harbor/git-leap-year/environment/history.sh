#!/bin/bash
set -eu
git init -q -b main
git config user.name example
git config user.email example@example.invalid
cat >leap.sh <<'END'
#!/bin/bash
if (($1 % 4 == 0)); then echo yes; else echo no; fi
END
chmod +x leap.sh
git add .
git commit -qm 'Tell leap years'
git tag start
