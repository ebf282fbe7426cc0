# Sourced by each suite: strict mode, a scratch folder, cached tools, and services that end with the suite.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

ROOT=$PWD
BIN=$ROOT/.venv/bin
CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/turnmill
SCRATCH=$(mktemp -d)
services=()

finish() {
  local status=$? service log
  # Each service leads a process group, so its workers end with it.
  for service in "${services[@]}"; do kill -- "-$service" 2>/dev/null || true; done
  wait
  if [ $status -ne 0 ]; then
    for log in "$SCRATCH"/*.log; do [ ! -f "$log" ] || tail -v -n 30 "$log" | cut -c 1-400; done
  fi
  rm -rf "$SCRATCH"
}
trap finish EXIT

# go_tool NAME PACKAGE VERSION: build the program once, and print its path.
go_tool() {
  local folder=$CACHE/$1-${3#v}
  [ -x "$folder/${2##*/}" ] || GOBIN=$folder go install "$2@$3" >&2 || return
  echo "$folder/${2##*/}"
}

# The port is below those that the system hands out. Beam's servers ask for one on ::1, and if a service has the
# same number on 127.0.0.1, their clients reach that service instead.
free_port() {
  local port
  while port=$((20000 + RANDOM % 10000)); (exec 3<>"/dev/tcp/127.0.0.1/$port") 2>/dev/null; do :; done
  echo "$port"
}

# serve NAME PORT COMMAND...: start a service outside the checkout, and wait until it listens on the port.
serve() {
  local name=$1 port=$2 _
  shift 2
  set -m
  (cd "$SCRATCH" && exec "$@") </dev/null >"$SCRATCH/$name.log" 2>&1 &
  set +m
  services+=($!)
  for _ in $(seq 600); do
    (exec 3<>"/dev/tcp/127.0.0.1/$port") 2>/dev/null && return
    kill -0 $! 2>/dev/null || break
    sleep 0.1
  done
  echo "$name did not start" >&2
  return 1
}

# This Cloud Storage emulator honours preconditions, which the writer's lock needs.
gcs_emulator() {
  go_tool fake-gcs-server github.com/fsouza/fake-gcs-server v1.56.1
}

serve_gcs() {
  local program port
  program=$(gcs_emulator)
  port=$(free_port)
  export TURNMILL_TEST_GCS=127.0.0.1:$port
  serve gcs "$port" "$program" -scheme http -host 127.0.0.1 -port "$port" -backend memory -log-level warn \
    -external-url "http://$TURNMILL_TEST_GCS" -public-host "$TURNMILL_TEST_GCS"
}
