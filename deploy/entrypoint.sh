#!/bin/sh
# The images' entry point: `lorikeet serve` on all interfaces, with its caches on the volume.
set -eu

cache=${HF_HUB_CACHE:-${HUGGINGFACE_HUB_CACHE:-}}
if [ -z "$cache" ]; then
  cache=$HF_HOME/hub
  # LoRAX and older versions of TGI keep their models at the top of the volume.
  for model in "$HF_HOME"/models--*; do
    if [ -d "$model" ]; then cache=$HF_HOME; fi
  done
fi

can_write() {
  mkdir -p "$1" 2>/dev/null && [ -w "$1" ]
}

# Docker makes a missing volume as root, and LoRAX and TGI fill theirs as root.
if ! can_write "$cache" || ! can_write "$cache/.locks" || ! can_write "$cache/lorikeet"; then
  problem="user $(id -u) can't write to $cache"
  remedy="give it the volume with 'chown -R $(id -u) FOLDER', or run as the volume's owner with --user"
  case " $* " in *" --download-only "*)
    echo "lorikeet: $problem; $remedy." >&2
    exit 1
  esac
  if ! stand_in=$(mktemp -d 2>/dev/null); then
    echo "lorikeet: $problem or to ${TMPDIR:-/tmp}; $remedy." >&2
    exit 1
  fi
  echo "lorikeet: warning: $problem, so new downloads are lost with the container; $remedy." >&2
  # Links keep what the volume has in use. A branch's commit is copied, since it is rewritten when it moves.
  for model in "$cache"/models--*; do
    if [ -d "$model" ]; then
      cp -R --symbolic-link --no-preserve=mode "$model" "$stand_in"
      if [ -d "$model/refs" ]; then
        cp -R --remove-destination --no-preserve=mode "$model/refs" "$stand_in/${model##*/}"
      fi
    fi
  done
  cache=$stand_in
fi
export HF_HUB_CACHE="$cache"
export HF_XET_CACHE="${HF_XET_CACHE:-$cache/lorikeet/xet}"
export TRITON_CACHE_DIR="${TRITON_CACHE_DIR:-$cache/lorikeet/triton}"

case ${1:-} in
  serve) shift ;;
  --version | [!-]*) exec lorikeet "$@" ;;
esac
exec lorikeet serve --hostname 0.0.0.0 "$@"
