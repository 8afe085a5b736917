# What the parts call to run programs and to add lines to the report. `run` sources it.

say() { printf '%s\n' "$@" | tee -a "$report"; }

# record OUTCOME LABEL [DETAIL]: adds a line to the current part. The outcome is passed, FAILED,
# skipped, or for a figure met, missed or measured. A figure of the rig's is marked as modelled.
record() {
  local outcome=$1
  [[ -z $on_rig || $outcome != @(met|missed|measured) ]] || outcome=modelled
  ((++outcomes[$outcome]))
  lines+=("$(printf '  %-8s %s' "$outcome" "$2${3:+: $3}")")
}

# Adds its input under the last line.
indent() { mapfile -t -O ${#lines[@]} lines < <(sed 's/^/             /'); }

skip_part() { reason=$1; }

is_out_of_time() { [[ -n $minutes ]] && ((SECONDS >= last_second)); }

# fail LABEL [DETAIL]: records the last program as failed, with the start of what went wrong. One
# that --minutes stopped before it reported anything wrong has not failed.
fail() {
  local detail=${2:-} errors='ERROR|Invalid|Race reported|Barrier error'
  if ((status == 124)) && is_out_of_time && ! grep -v 'SUMMARY' "$log" | grep -E "$errors" >/dev/null; then
    record skipped "$1" "$why_out_of_time"
    return
  fi
  ((status == 0)) || detail="exit status $status"
  ((status != 124)) || is_out_of_time || detail="the part passed its limit of $part_seconds s"
  record FAILED "$1" "$detail"
  indent < <({ grep -m 3 -B 2 -A 3 -E "$errors" "$log" || tail -n 6 "$log"; } | grep . | cut -c 1-200)
}

# in_time COMMAND...: runs it into $log, in the time that the part has left. The status is 124 if
# that ran out.
in_time() {
  local left=$((deadline - SECONDS))
  status=124
  : >"$log"
  ((left > 0)) || return $status
  timeout --foreground -k 10 $left "$@" >"$log" 2>&1 </dev/null
  status=$?
  ((status != 137 || SECONDS < deadline)) || status=124
  return $status
} 2>/dev/null

# launch PROGRAM [ARG...]: runs a program of the bundle with `in_time`. A part may set `launcher`,
# which starts it in the machine's own environment, or `tool`, which shares the program's.
launch() {
  in_time "${launcher[@]}" \
    env "LD_PRELOAD=$preload" "LD_LIBRARY_PATH=$libraries" ${small:+YOKE_TEST_SMALL=1} "${jit[@]}" \
    "${tool[@]}" "$work/bin/$1" "${@:2}"
}

can_load() { ! LD_LIBRARY_PATH=$libraries ldd "$work/bin/$1" 2>&1 | grep -E "${2:-not found}" >/dev/null; }

# check LABEL PATTERN PROGRAM [ARG...]: the program must succeed and print the pattern.
check() {
  if launch "${@:3}" && grep -qE "$2" "$log"; then
    record passed "$1" "$(grep -m 1 -oE "$2" "$log")"
  else
    fail "$1" "$(grep -m 1 'accuracy' "$log" || echo "it did not print $2")"
  fi
}

# test_file LABEL PROGRAM FILE [ARG...]: runs the test cases of a source file. A case that prints
# "SKIPPED name: reason" gets a line of its own, and is not counted as passed. If the part has set
# `proof`, the output must hold that text.
test_file() {
  local cases skips skip
  launch "$2" --no-colors "--source-file=*/$3" "${@:4}" || { fail "$1" && return; }
  cases=$(sed -nE 's/.*\[doctest\] test cases: *([0-9]+) .*/\1/p' "$log" | head -n 1)
  ((${cases:-0} > 0)) || { fail "$1" "no test case ran" && return; }
  [[ -z ${YOKE_TEST_RIG:-} ]] || grep -qE '\[doctest\] assertions: *[1-9]' "$log" ||
    { fail "$1" "it checked nothing, so it no longer names the rig ${YOKE_TEST_RIG%|}" && return; }
  grep -qF "$proof" "$log" || { fail "$1" "it did not print $proof" && return; }
  mapfile -t skips < <(sed -n 's/^SKIPPED //p' "$log")
  cases=$((cases - ${#skips[@]}))
  ((cases == 0)) || record passed "$1" "$(counted $cases case)"
  for skip in "${skips[@]}"; do record skipped "$skip"; done
}

# figure COUNTER "at most"|"at least" TARGET LABEL: reports a counter of the last benchmark run.
# A missed target is reported, but is no failure.
figure() {
  local value outcome
  value=$(sed -nE "s/^ *\"$1\": *([-+.0-9e]+),?\$/\1/p" "$log")
  if [[ -z $value && -n $on_rig ]]; then
    record skipped "$4" "not measured on the virtual rig (target: $2 $3)"
  elif [[ -z $value ]]; then
    fail "$4" "the benchmark did not report it"
  else
    outcome=$(awk -v value="$value" -v bound="$2" -v target="$3" \
      'BEGIN { print (bound == "at most" ? value + 0 <= target + 0 : value + 0 >= target + 0) ? "met" : "missed" }')
    record "$outcome" "$4" "$(printf '%.3f' "$value") (target: $2 $3)"
  fi
}

# counters LABEL PROGRAM BENCHMARK...: reports every counter of the benchmarks in one table. Each
# has a process of its own, so that a failure does not lose the others' figures.
counters() {
  local name result files=()
  for name in "${@:3}"; do
    result=$work/${name//\//-}.json
    rm -f "$result"
    if launch "$2" "--benchmark_filter=^$name(/|\$)" "--benchmark_out=$result" --benchmark_out_format=json &&
      [[ -n $(awk -f "$bundle/table.awk" "$result" 2>/dev/null) ]]; then
      files+=("$result")
    else
      fail "$name" "it reported no counter"
    fi
  done
  ((${#files[@]})) || return
  record measured "$1"
  indent < <(awk -f "$bundle/table.awk" "${files[@]}")
}

# python_check LABEL SCRIPT [ARG...]: the script prints "result: " and what it found. A status of
# 77, from a script that cannot run here, is left to the caller.
python_check() {
  in_time python3 "$work/python/$2" "${@:3}"
  case $status in
  0) record passed "$1" "$(sed -n 's/^result: //p' "$log")" ;;
  77) ;;
  *) fail "$1" ;;
  esac
}

counted() { if (($1 == 1)); then echo "1 $2"; else echo "$1 ${2}s"; fi; }
