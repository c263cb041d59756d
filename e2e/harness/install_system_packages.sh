#!/usr/bin/env bash
# Installs the Debian packages that the heavy tier needs. Needs root.
set -euo pipefail
packages=(buildah containerd containernetworking-plugins debootstrap g++ git iproute2 iptables openssl procps runc tini)

missing=()
for package in "${packages[@]}"; do
  [ "$(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
done
if [ ${#missing[@]} -gt 0 ]; then
  # A source that cannot be reached is no reason to stop: the install says so if it mattered.
  apt-get update -qq || true
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
fi
