#!/usr/bin/env bash
# Installs the Debian packages that the heavy tier and the Prometheus tests need. Needs root.
set -euo pipefail
packages=(buildah containerd containernetworking-plugins debootstrap g++ git iproute2 iptables openssl procps runc tini)
command -v javac >/dev/null || packages+=(default-jdk-headless)

missing=()
for package in "${packages[@]}"; do
  [ "$(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
done
if [ ${#missing[@]} -gt 0 ]; then
  # A source that cannot be reached is no reason to stop: the install says so if it mattered.
  apt-get update -qq || true
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
fi

# Installing Debian's prometheus would enable a server on every address, so only its two programs are unpacked.
if ! command -v prometheus >/dev/null || ! command -v promtool >/dev/null; then
  folder=$(mktemp -d)
  trap 'rm -rf "$folder"' EXIT
  cd "$folder"
  chown _apt .
  apt-get update -qq || true
  # Some releases have promtool in a package of its own.
  apt-get download -qq prometheus $(apt-cache search --names-only '^promtool$' | cut -d' ' -f1)
  for archive in *.deb; do dpkg-deb --extract "$archive" .; done
  install usr/bin/prometheus usr/bin/promtool /usr/local/bin
fi
