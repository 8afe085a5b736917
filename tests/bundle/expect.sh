# What the tests of the bundle share.
source "$(dirname "${BASH_SOURCE[0]}")/../programs/expect.sh"

ends() { # STATUS COMMAND...: it exits with that status.
  run "${@:2}"
  local status=$?
  if ((status == $1)); then ((++passed)); else fail "${*:2} should exit with $1, and not $status"; fi
}
says() { for pattern; do if matches "$pattern"; then ((++passed)); else fail "the report should have $pattern"; fi; done; }
never_says() { if matches "$1"; then fail "the report should not have $1"; else ((++passed)); fi; }
