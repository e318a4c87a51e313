"""The bash code through which an interactive shell takes commands, and says when each begins and ends.

The shell reports with marks, which are escape sequences that no real terminal uses. They hold nothing secret: a
program that prints one can only confuse its own agent.
"""

import re

MARK_START = b"\x1b]7770;"
MARK = re.compile(re.escape(MARK_START) + rb"([A-Z]);(\d{1,9})\x07")
# Each mark has one of these letters, and a number.
READY = b"R"  # the shell has started; the number is its process id
HAS_PROFILE = b"P"  # the same as READY, but there is a profile to read
LISTENING = b"L"  # the shell is ready to read a command
BEGAN = b"B"  # the command has begun
ENDED = b"E"  # the command has ended; the number is its exit code
EXITED = b"X"  # the shell has ended; the number is its exit code

# Without line editing, bash gives no key a meaning of its own. The profile is read later, as a command, so that one
# which hangs or exits can be left out.
SHELL = "bash --login --noprofile --noediting +H +o history -i"
REPORT_EXIT = r"printf '\e]7770;X;%d\a' $?"

# A command is evaluated outside any function, so that what it declares is global, and inside a sourced file, where
# bash does not announce the process ids of background jobs, which differ from run to run.
#
# `_atoll_end` runs after the command and again before the prompt, since Ctrl-C may skip the first, or discard its
# mark. It throws away input that the command did not read, which the shell would run. Its own syntax error resets
# the parser, which in bash 5.2 corrupts the shell's memory after a `$(` that was never closed.
#
# Marks go to descriptor 255, where bash keeps its terminal, since the agent may redirect the others or delete /dev/tty.
_HOOKS = r"""
unset ATOLL_HOOKS MAILCHECK
_atoll_mark() { builtin printf '\e]7770;%s;%d\a' "$1" "$2" >&255; }
_atoll_begin() {
  local mark text
  builtin printf -v mark '\e]7770;L;0\a'
  IFS= builtin read -rs -d ';' -p "$mark" text 2>&255
  builtin printf -v _atoll_code %b "$text"
  export -n _atoll_code
  _atoll_running=1
  _atoll_run='{ _atoll_resume && :; } 2>/dev/null; \eval "$_atoll_code" 62<&-; { _atoll_end; } 2>/dev/null'
  if [[ -r /dev/fd/62 ]] 62<<<''; then _atoll_run="\\. /dev/fd/62 62<<<'$_atoll_run'"
  else _atoll_run=${_atoll_run/62<&-}; fi 2>/dev/null
  _atoll_mark B 0
}
_atoll_resume() { [[ $_atoll_flags != *x* ]] || set -x; return $_atoll_status; }
_atoll_end() {
  local status=$? unread=1
  if [[ $_atoll_running ]]; then
    _atoll_status=$status _atoll_flags=$- _atoll_running=
    set +x
    ((status == 0)) || command eval ')' || :
    while [[ $unread ]] && builtin read -t 0; do builtin read -rs -t 0.005 -N 65536 unread || :; done
  fi
  _atoll_mark E $_atoll_status
  _atoll_prompt
}
_atoll_prompt() {
  unset PROMPT_COMMAND PS0 PS1 PS2 TMOUT || :
  PROMPT_COMMAND='{ _atoll_end; } 2>/dev/null' PS1='\[\]' PS2=
  export -n PROMPT_COMMAND PS1 PS2
}
readonly -f _atoll_mark _atoll_begin _atoll_resume _atoll_end _atoll_prompt
_atoll_status=0 _atoll_flags= _atoll_running=
_atoll_prompt
alias ls='ls -1'
export HISTFILE= LESSHISTFILE=- PAGER=${PAGER-cat} QUOTING_STYLE=${QUOTING_STYLE-literal}
if [[ -r /etc/profile || -r ~/.bash_profile || -r ~/.bash_login || -r ~/.profile ]]
then _atoll_mark P $$; else _atoll_mark R $$; fi
"""
VARIABLES = {"TERM": "xterm", "ATOLL_HOOKS": _HOOKS, "PROMPT_COMMAND": 'eval "$ATOLL_HOOKS"'}

# Debian's /etc/profile sets PATH anew, which would lose the folders that an image added to it.
READ_PROFILE = r"""{
IFS=: read -ra _atoll_path <<<"$PATH"
if [[ -r /etc/profile ]]; then . /etc/profile; fi
_atoll_lost=
for _atoll_each in "${_atoll_path[@]}"; do
  [[ :$PATH: == *:"$_atoll_each":* ]] || _atoll_lost+=$_atoll_each:
done
PATH=$_atoll_lost$PATH
unset _atoll_path _atoll_lost _atoll_each
if [[ -r ~/.bash_profile ]]; then . ~/.bash_profile
elif [[ -r ~/.bash_login ]]; then . ~/.bash_login
elif [[ -r ~/.profile ]]; then . ~/.profile
fi
set +e
} </dev/null"""

# Ctrl-U removes keys that no program read. On a terminal left in raw mode it only spoils the `:` after it.
CLEAR_LINE = b"\x15"
# This is all that is typed at the prompt. The command follows once the shell has turned off the terminal's echo and
# its limit on the length of a line.
REQUEST = b': ; _atoll_begin; \\eval "$_atoll_run"\n'
_SPECIAL = re.compile(rb"[^ -~]|[\\;]")


def encoded(command: bytes) -> bytes:
    """Return `command` as `_atoll_begin` reads it: in printable characters, whatever it holds."""
    return _SPECIAL.sub(lambda byte: b"\\x%02x" % ord(byte[0]), command) + b";"
