# shellcheck shell=bash
# What the scripts in this folder share. It keeps to the Bash 3.2 that macOS has.
#
# A script declares its options as variables with their defaults (opt_max_restarts=10 is --max-restarts),
# documents them in the comment at its top, which is its --help, and then calls parse_options "$@".

set -euo pipefail

REPOSITORY=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export PYTHONPATH=$REPOSITORY${PYTHONPATH:+:$PYTHONPATH}
if [[ -z ${PYTHON:-} && -x $REPOSITORY/.venv/bin/python ]]; then
  PYTHON=$REPOSITORY/.venv/bin/python
fi
export PYTHON=${PYTHON:-python3}

dry_run=false
arguments=()
settings=()

# Status 2 is the trainer's own for "change something; do not restart".
die() {
  echo "ERROR: $*" >&2
  exit 2
}

# Sets the opt_* variables and dry_run. It collects all that is not an option in the array `arguments`, and
# each --set in `settings`.
parse_options() {
  local name variable
  while (($#)); do
    case $1 in
      -h | --help) sed -n '1d; /^#/!q; s/^# \{0,1\}//p' "$0" && exit ;;
      --dry-run) dry_run=true ;;
      --) shift && arguments+=("$@") && break ;;
      -*)
        name=${1%%=*}
        variable=${name#--}
        variable=opt_${variable//-/_}
        [[ $name =~ ^--[a-z-]+$ && -n ${!variable+declared} ]] || die "$name is not an option; see --help."
        if [[ $1 == *=* ]]; then
          printf -v "$variable" %s "${1#*=}"
        else
          [[ $# -gt 1 && $2 != --* ]] || die "$name needs a value."
          printf -v "$variable" %s "$2"
          shift
        fi
        [[ $name != --set ]] || settings+=("--set=${!variable}")
        ;;
      *) arguments+=("$1") ;;
    esac
    shift
  done
}

# require_options zone tpu-type: names all that are missing at once.
require_options() {
  local name variable missing=
  for name; do
    variable=opt_${name//-/_}
    [[ -n ${!variable} ]] || missing+=" --$name"
  done
  [[ -z $missing ]] || die "Missing:$missing. See --help."
}

# require_numbers LEAST nodes gpus
require_numbers() {
  local least=$1 name variable
  for name in "${@:2}"; do
    variable=opt_${name//-/_}
    [[ ${!variable} =~ ^(0|[1-9][0-9]*)$ && ${!variable} -ge $least ]] ||
      die "--$name must be a whole number, at least $least, but it is '${!variable}'."
  done
}

require_program() {
  $dry_run || command -v "$1" >/dev/null || die "$1 is not on the PATH."
}

# Checks the program, or the config and its overrides, before any machine is asked for.
check_run() {
  ((${#arguments[@]})) || die "Missing: a config file, or a program. See --help."
  "$PYTHON" -c 'import sys, yaml; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
    die "$PYTHON is not Python 3.11+ with PyYAML. Run 'make setup' in $REPOSITORY, or set PYTHON."
  "$PYTHON" "$REPOSITORY/end_to_end/check_run.py" "$@" ${settings[@]+"${settings[@]}"} -- "${arguments[@]}"
}

# A folder, in `scratch`, that goes away when the script ends.
make_scratch() {
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
}

# Puts what another machine needs to run the trainer into $scratch/code.
stage_code() {
  mkdir -p "$scratch/code"
  tar -C "$REPOSITORY" --exclude=__pycache__ -cf - \
    MaxText configs end_to_end pyproject.toml requirements.txt setup.py | tar -C "$scratch/code" -xf -
}

# stage_run CODE: adds $scratch/code/run.sh, and the config or program that it starts. The settings travel as
# files, so that no ssh, YAML template or Kubernetes on the way can take a quote or a $(...) for its own.
stage_run() {
  local file
  mkdir -p "$scratch/code"
  check_run --for-remote "$scratch/code" "--code=$1"
  for file in "$scratch"/code/run.*; do
    if $dry_run; then sed "s/^/# ${file##*/}: /" "$file"; fi
  done
}

count_gpus() {
  if [[ -n ${CUDA_VISIBLE_DEVICES:-} ]]; then
    tr , '\n' <<<"$CUDA_VISIBLE_DEVICES" | grep -c .
  else
    nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU ' || die "No GPU was found with nvidia-smi."
  fi
}

# Runs a command; under --dry-run, prints it.
run() {
  if $dry_run; then
    printf '%q ' "$@"
    echo
  else
    "$@"
  fi
}
