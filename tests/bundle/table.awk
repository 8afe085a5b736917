# Prints the counters in Google Benchmark's JSON files. Those whose names end in a size, such as
# nccl_1M, make a table with a row for each size. The others get a line each.

function number(value) { return sprintf(value >= 100 ? "%.0f" : value >= 10 ? "%.1f" : "%.3f", value) }
function bytes(size) { return size * 1024 ^ index("KMG", substr(size, length(size))) }
function cell(column, text) { return sprintf("  %" (length(column) > 7 ? length(column) : 7) "s", text) }

# A benchmark's counters follow its time unit.
/^ *}/ { in_counters = 0 }
in_counters && /": *-?([0-9]|NaN|Infinity)/ {
  split($0, quoted, "\"")
  name = quoted[2]
  value = $NF ~ /^-?[0-9]/ ? number($NF + 0) : "nan"
  if (match(name, /_[0-9]+[KMG]$/)) {
    column = substr(name, 1, RSTART - 1)
    size = substr(name, RSTART + 1)
    if (!(column in has_column)) has_column[columns[++column_count] = column] = 1
    if (!(size in has_size)) {
      has_size[size] = 1
      for (i = ++size_count; i > 1 && bytes(sizes[i - 1]) > bytes(size); --i) sizes[i] = sizes[i - 1]
      sizes[i] = size
    }
    values[column, size] = value
  } else {
    printf "%-18s %s\n", name, value
  }
}
/"time_unit"/ { in_counters = 1 }

END {
  if (size_count == 0) exit
  line = "bytes"
  for (c = 1; c <= column_count; ++c) line = line cell(columns[c], columns[c])
  print line
  for (s = 1; s <= size_count; ++s) {
    line = sprintf("%5s", sizes[s])
    for (c = 1; c <= column_count; ++c)
      line = line cell(columns[c], (columns[c], sizes[s]) in values ? values[columns[c], sizes[s]] : "-")
    print line
  }
}
