#!/usr/bin/env bash
# A one-node Kubernetes with real pods, inside its own network, mount and process namespaces, with no route out.
# Needs root and cgroup v1. STATE names its folder, and TOOLS the folder whose bin/ has Kubernetes, etcd and CoreDNS.
#   cluster.sh up              start it
#   cluster.sh exec CMD...     run CMD inside, with KUBECONFIG and PATH set
#   cluster.sh load FILE.tar   import an image archive
#   cluster.sh gpu N           advertise N nvidia.com/gpu, which pods can be scheduled against but not use
#   cluster.sh down            end everything; the logs stay in $STATE/log
set -euo pipefail
SELF=$(readlink -f "$0")
export STATE=${STATE:?} TOOLS=${TOOLS:?} CG=${CG:-warmroute-test}
export PATH=$TOOLS/bin:$PATH KUBECONFIG=$STATE/kubeconfig KUBECACHEDIR=$STATE/cache
export HELM_CACHE_HOME=$STATE/helm HELM_CONFIG_HOME=$STATE/helm HELM_DATA_HOME=$STATE/helm
NODE=node1 IP=10.244.0.1 PODS=10.244.0.0/24 SVCS=10.96.0.0/24 API_SVC=10.96.0.1
P=$STATE/pki

starttime() { sed 's/.*) //' "/proc/$1/stat" 2>/dev/null | cut -d' ' -f20; }
holder() { # pid of the namespaces' init, only if it is still the process that `up` started
  local pid t; [ -f "$STATE/pid" ] && read -r pid t <"$STATE/pid" && [ "$(starttime "$pid")" = "$t" ] && echo "$pid"; }
inside() { local p; p=$(holder) || { echo "cluster is not up" >&2; exit 1; }
  nsenter -t "$p" -n -m -p -u -i --wdns="$PWD" "$@"; }
until_ok() { local what=$1 end=$((SECONDS + ${WAIT:-120})); shift
  until "$@" >/dev/null 2>&1; do
    [ $SECONDS -lt $end ] || { echo "timed out: $what (see $STATE/log)" >&2; exit 1; }; sleep 0.3; done
  echo "[${SECONDS}s] $what"; }
daemon() { local n=$1; shift; setsid -f "$@" </dev/null >"$STATE/log/$n.log" 2>&1; }
cert() { # name subject extensions
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 -subj "$2" \
    -keyout "$P/$1.key" -out "$P/$1.crt" -CA "$P/ca.crt" -CAkey "$P/ca.key" \
    -addext basicConstraints=CA:FALSE -addext "$3" 2>/dev/null; }

isolate() {
  hostname $NODE
  mount --make-rshared /        # already cut off from the host's mounts by unshare
  # Hard-coded paths of kubelet, shims and CNI land in $STATE, not on the machine.
  mount -t tmpfs tmpfs /run
  mount --bind "$STATE/varlib" /var/lib
  mount --bind "$STATE/log" /var/log
  echo "nameserver 127.0.0.1" >"$STATE/resolv.conf"; mount --bind "$STATE/resolv.conf" /etc/resolv.conf
  printf '127.0.0.1 localhost\n%s %s\n' $IP $NODE >"$STATE/hosts"; mount --bind "$STATE/hosts" /etc/hosts
  # The kubelet sets these machine-wide sysctls; hand it private files instead.
  for s in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \
           kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
    [ -e /proc/sys/$s ] || continue
    cat /proc/sys/$s >"/run/sysctl.${s//\//.}"; mount --bind "/run/sysctl.${s//\//.}" /proc/sys/$s; done
  ip link set lo up
  ip link add cni0 address 02:00:00:00:00:01 type bridge; ip addr add $IP/24 dev cni0; ip link set cni0 up
  ip route add $SVCS dev cni0   # there is no default route, so ClusterIPs need one of their own
  sysctl -qw net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1   # both are per namespace
}

control_plane() {
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 -subj /CN=test-ca \
    -addext keyUsage=critical,keyCertSign -keyout "$P/ca.key" -out "$P/ca.crt" 2>/dev/null
  cert api /CN=kube-apiserver "subjectAltName=IP:127.0.0.1,IP:$IP,IP:$API_SVC,DNS:kubernetes,DNS:kubernetes.default,DNS:kubernetes.default.svc,DNS:kubernetes.default.svc.cluster.local"
  cert admin /O=system:masters/CN=admin extendedKeyUsage=clientAuth
  openssl genrsa -out "$P/sa.key" 2048 2>/dev/null
  cat >"$KUBECONFIG" <<E
apiVersion: v1
kind: Config
current-context: t
clusters: [{name: t, cluster: {server: "https://$IP:6443", certificate-authority: $P/ca.crt}}]
users: [{name: t, user: {client-certificate: $P/admin.crt, client-key: $P/admin.key}}]
contexts: [{name: t, context: {cluster: t, user: t, namespace: default}}]
E
  chmod 600 "$KUBECONFIG"
  cat >"$STATE/audit.yaml" <<E
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules: [{level: Metadata, userGroups: ["system:serviceaccounts"], verbs: [create, update, patch, delete]}]
E
  daemon etcd etcd --data-dir /run/etcd --listen-client-urls http://127.0.0.1:12379 \
    --advertise-client-urls http://127.0.0.1:12379 --listen-peer-urls http://127.0.0.1:12380
  daemon apiserver kube-apiserver --etcd-servers=http://127.0.0.1:12379 --advertise-address=$IP \
    --service-cluster-ip-range=$SVCS --authorization-mode=RBAC --client-ca-file="$P/ca.crt" \
    --audit-policy-file="$STATE/audit.yaml" --audit-log-path="$STATE/log/audit.log" \
    --enable-admission-plugins=OwnerReferencesPermissionEnforcement \
    --tls-cert-file="$P/api.crt" --tls-private-key-file="$P/api.key" \
    --service-account-issuer=https://kubernetes.default.svc --service-account-key-file="$P/sa.key" \
    --service-account-signing-key-file="$P/sa.key" --kubelet-preferred-address-types=InternalIP \
    --kubelet-client-certificate="$P/admin.crt" --kubelet-client-key="$P/admin.key"
  until_ok "API server ready" kubectl get --raw /readyz
  daemon controller-manager kube-controller-manager --kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0 \
    --service-account-private-key-file="$P/sa.key" --root-ca-file="$P/ca.crt" --flex-volume-plugin-dir=/run/flex
  daemon scheduler kube-scheduler --kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0
}

node() {
  for h in /sys/fs/cgroup/*/; do mkdir -p "$h$CG"; done
  for f in cpus mems; do cat /sys/fs/cgroup/cpuset/cpuset.$f >"/sys/fs/cgroup/cpuset/$CG/cpuset.$f"; done
  echo "${POD_MEMORY:-12G}" >"/sys/fs/cgroup/memory/$CG/memory.limit_in_bytes"   # cap for all pods together
  mkdir -p "$STATE/cni"
  cat >"$STATE/cni/10-bridge.conflist" <<E
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0", "isGateway": true,
  "hairpinMode": true, "ipam": {"type": "host-local", "ranges": [[{"subnet": "$PODS"}]], "routes": [{"dst": "$SVCS"}]}}]}
E
  cat >"$STATE/containerd.toml" <<E
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:1"
  restrict_oom_score_adj = true   # root in a sandbox may lack CAP_SYS_RESOURCE
  [plugins."io.containerd.grpc.v1.cri".cni]
    bin_dir = "/usr/lib/cni"
    conf_dir = "$STATE/cni"
E
  cat >"$STATE/kubelet.yaml" <<E
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: $P/ca.crt}}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
cgroupRoot: /$CG
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
evictionHard: {memory.available: "0%", nodefs.available: "0%", nodefs.inodesFree: "0%", imagefs.available: "0%"}
imageGCHighThresholdPercent: 100
imageGCLowThresholdPercent: 99
volumePluginDir: /run/flex
clusterDomain: cluster.local
clusterDNS: [$IP]
resolvConf: ""
E
  cat >"$STATE/proxy.yaml" <<E
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
clientConnection: {kubeconfig: $KUBECONFIG}
mode: iptables
clusterCIDR: $PODS
oomScoreAdj: 0
conntrack: {maxPerCore: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}   # the table's size is machine-wide
E
  cat >"$STATE/Corefile" <<E
. {
  bind $IP
  template ANY ANY {
    rcode NXDOMAIN
  }
}
cluster.local in-addr.arpa {
  bind $IP
  errors
  kubernetes cluster.local in-addr.arpa {
    kubeconfig $KUBECONFIG t
    pods insecure
    ttl 1
  }
}
E
  daemon containerd containerd --config "$STATE/containerd.toml"
  until_ok containerd ctr version
  ctr -n k8s.io images import "$STATE/pause.tar" >/dev/null
  daemon kubelet kubelet --config "$STATE/kubelet.yaml" --kubeconfig "$KUBECONFIG" --node-ip $IP
  daemon proxy kube-proxy --config "$STATE/proxy.yaml"
  daemon coredns coredns -conf "$STATE/Corefile"
  until_ok "node Ready" sh -c "kubectl get node $NODE -o jsonpath='{.status.conditions[?(@.type==\"Ready\")].status}/{.spec.taints}' | grep -qx True/"
}

pause_image() { # the sandbox image of every pod, as a docker-archive
  local d=$STATE/pause; mkdir -p "$d"
  gcc -Os -static -s -o "$d/pause" -x c - <<'E'
#include <signal.h>
#include <unistd.h>
static void bye(int s) { _exit(0); }
int main(void) { signal(SIGTERM, bye); signal(SIGINT, bye); signal(SIGCHLD, SIG_IGN); for (;;) pause(); }
E
  tar -C "$d" -cf "$d/layer.tar" pause
  printf '{"architecture":"%s","os":"linux","config":{"Entrypoint":["/pause"],"User":"65535:65535"},"rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' \
    "$(dpkg --print-architecture)" "$(sha256sum <"$d/layer.tar" | cut -d' ' -f1)" >"$d/config.json"
  echo '[{"Config":"config.json","RepoTags":["localhost/pause:1"],"Layers":["layer.tar"]}]' >"$d/manifest.json"
  tar -C "$d" -cf "$STATE/pause.tar" manifest.json config.json layer.tar
}

case ${1:-} in
up)
  if holder >/dev/null; then echo "already up" >&2; exit 1; fi
  if [ -e "$STATE" ] && [ ! -e "$STATE/.cluster" ]; then echo "$STATE is not a cluster's state folder" >&2; exit 1; fi
  rm -rf --one-file-system "$STATE"; mkdir -p "$P" "$STATE/log" "$STATE/varlib"; touch "$STATE/.cluster"
  pause_image
  setsid unshare -n -m -p -u -i -f --mount-proc --kill-child tini -- sleep "${MAX_LIFE:-7200}" </dev/null >"$STATE/log/init.log" 2>&1 &
  outer=$!; disown
  until_ok namespaces sh -c "grep -qx tini /proc/\$(pgrep -P $outer)/comm"
  pid=$(pgrep -P $outer); echo "$pid $(starttime "$pid")" >"$STATE/pid"
  inside "$SELF" _boot || { "$SELF" down; exit 1; } ;;
_boot)
  [ "$(cat /proc/1/comm)" = tini ] && [ -z "$(ip route)" ] || { echo "not in a fresh namespace" >&2; exit 1; }
  isolate; control_plane; node
  until_ok "controllers running" kubectl get serviceaccount/default configmap/kube-root-ca.crt ;;
exec) shift; inside "$@" ;;
load) inside ctr -n k8s.io images import "$(readlink -f "$2")" ;;
gpu) inside kubectl patch node $NODE --subresource=status --type=merge -p "{\"status\":{\"capacity\":{\"nvidia.com/gpu\":\"$2\"},\"allocatable\":{\"nvidia.com/gpu\":\"$2\"}}}" ;;
down)
  # Ending pid 1 of the pid namespace ends every daemon and pod; mounts, links and rules go with the namespaces.
  if p=$(holder); then kill -KILL "$p"; until_ok "processes gone" test ! -e "/proc/$p/ns/net"; fi
  rmcg() { local h; for h in /sys/fs/cgroup/*/; do [ ! -d "$h$CG" ] || find "$h$CG" -depth -type d -exec rmdir {} + || return 1; done; }
  until_ok "cgroups gone" rmcg
  rm -rf --one-file-system "$STATE/pid" "$STATE/varlib" ;;
*) sed -n '2,8p' "$SELF"; exit 2 ;;
esac
