#!/bin/sh
# Fails if a kernel object has wide instructions in a function that other objects may share.
#
# The linker keeps any one copy of a weak symbol, so such a function could be reached on a CPU that
# lacks them. Symbols that name the instruction set's own namespace are safe.
# Usage: check_weak_symbols.sh NAMESPACE OBJECT
set -eu
namespace=$1
object=$2
own="3cpu${#namespace}$namespace"

symbols=$(nm --defined-only "$object")
code=$(objdump --disassemble --no-show-raw-insn "$object")

printf '%s\n' "$symbols" "$code" | awk -v own="$own" '
  NF == 3 && $2 == "W" && index($3, own) == 0 { shared["<" $3 ">:"] = 1 }
  /^[0-9a-f]+ <.*>:$/ { current = $2 }
  # All that AVX and later added starts with v or k; the rest is BMI and POPCNT.
  /^ *[0-9a-f]+:\t/ && $2 ~ /^(v|k|andn$|bextr|bls|bzhi|mulx|pdep|pext$|popcnt|rorx|s[ah][lr]x)/ {
    wide++
    if (current in shared) { print $2 " in " current; delete shared[current]; found++ }
  }
  END {
    if (!wide) print "No wide instruction anywhere: the disassembly was not understood."
    exit (found || !wide)
  }'
