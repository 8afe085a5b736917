# Checks for tests that run whole programs. `on` is put before each command.
set -uo pipefail
scratch=$(mktemp -d) && log=$scratch/log && on=() passed=0 failed=0
trap 'rm -rf "$scratch"' EXIT

fail() {
  ((++failed))
  echo "FAILED: $*"
  tail -n 40 "$log"
}
run() { "${on[@]}" "$@" >"$log" 2>&1; }
# A pattern matches one line, or the whole output with `.` matching line ends.
matches() { grep -qE -- "$1" "$log" || grep -qzE -- "$1" "$log"; }

expect() { # PATTERN COMMAND...: it succeeds and prints that.
  if run "${@:2}" && matches "$1"; then ((++passed)); else fail "${*:2} should print $1"; fi
}
refuse() { # PATTERN COMMAND...: it fails, without crashing, and prints that.
  run "${@:2}"
  local status=$?
  if ((status > 0 && status < 126)) && matches "$1"; then ((++passed)); else fail "${*:2} should fail with $1"; fi
}
finish() {
  echo "$passed passed, $failed failed"
  ((failed == 0))
}
