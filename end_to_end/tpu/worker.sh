#!/usr/bin/env bash
# The half of launch_gcloud.sh that runs on each worker. It keeps the code, Python and the log in ~/maxtext-job.
#
#   worker.sh install PYTHON | start PYTHON MAX_RESTARTS | accept PYTHON OUTPUT [key=value ...] | logs | stop
#
# An empty PYTHON stands for the one that `install` sets up.

set -euo pipefail

job=$HOME/maxtext-job
python=${2:-$job/venv/bin/python}
mkdir -p "$job"

# The launcher holds this lock for as long as it lives, so unlike its pid it cannot go stale.
exec 9>"$job/lock"
is_running() { ! flock --nonblock 9; }

case $1 in
  install | start | accept)
    if is_running; then
      echo "ERROR: A job is running on $(hostname). Stop it first." >&2
      exit 2
    fi
    echo $$ >"$job/pid"
    ;;
esac

case $1 in
  install)
    rm -rf "$job/code"
    mkdir "$job/code"
    tar -C "$job/code" -xzf "$HOME/maxtext-code.tar.gz"
    if [[ -d $job/code/program ]]; then
      # This is never emptied, since the program may have written its results there.
      mkdir -p "$job/program"
      cp -Rf "$job/code/program/." "$job/program"
    fi
    if [[ -z $2 ]]; then
      theirs=()
      [[ ! -f $job/code/program/requirements.txt ]] || theirs=(--requirement "$job/program/requirements.txt")
      # The TPU images' own Python is too old, and uv can fetch a newer one.
      [[ -x $job/uv/bin/uv ]] || python3 -m pip install --quiet --target "$job/uv" uv
      [[ -x $python ]] || "$job/uv/bin/uv" venv --quiet --python 3.12 "$job/venv"
      "$job/uv/bin/uv" pip install --quiet --compile-bytecode --python "$python" \
        --editable "$job/code[tpu,hf,parquet,sentencepiece]" "${theirs[@]}"
    fi
    "$python" -c 'import yaml'
    ;;
  start)
    cd "$job/code"
    setsid nohup bash run.sh "$python" "$3" "$job/program" </dev/null >>"$job/log" 2>&1 &
    echo $! >"$job/pid"
    ;;
  accept)
    PYTHON=$python bash "$job/code/end_to_end/tpu/test_checkpointing.sh" --output "$3" "${@:4}"
    ;;
  logs)
    if is_running; then
      exec tail --lines=100 --follow --pid="$(cat "$job/pid")" "$job/log" 9>&-
    fi
    tail --lines=100 "$job/log"
    ;;
  stop)
    if is_running; then
      # The job may end in this very moment, because another worker got its signal first.
      kill -TERM "$(cat "$job/pid")" || true
      flock 9
      tail --lines=1 "$job/log"
    fi
    ;;
esac
