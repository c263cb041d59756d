"""A real API server and controller manager on loopback, without root. It has no node, so pods stay pending."""

import secrets

from e2e.harness.host import free_port, run, wait_until
from e2e.harness.kubectl import Kubernetes, write_kubeconfig
from e2e.harness.processes import Etcd


class ControlPlane(Kubernetes):
    def __init__(self, tools, processes, folder):
        port, token, key = free_port(), secrets.token_hex(), folder / "server.key"
        self._server, self._certificate, self._folder = f"https://127.0.0.1:{port}", folder / "server.crt", folder
        run(
            *(tools / "bin/openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"),
            *("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", self._certificate),
        )
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        super().__init__(tools, self.kubeconfig_for("admin", token), folder)
        server = processes.start(
            tools / "bin/kube-apiserver",
            f"--etcd-servers={Etcd(tools, processes, folder).start().url}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={port}",
            f"--tls-cert-file={self._certificate}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={folder / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
        )
        wait_until(
            lambda: self.kubectl("get", "--raw", "/readyz", check=False).returncode == 0,
            lambda: f"the API server:\n{server.stderr[-3000:]}",
            120,
        )
        self._start_controllers = lambda: processes.start(
            tools / "bin/kube-controller-manager",
            f"--kubeconfig={self.kubeconfig}",
            "--leader-elect=false",
            "--secure-port=0",
            "--controllers=deployment,replicaset,garbagecollector,namespace,serviceaccount",
        )

    def start_controllers(self):
        """After the CRD is in, or the garbage collector would take half a minute to learn of it."""
        self._start_controllers()

    def kubeconfig_for(self, user, token):
        return write_kubeconfig(self._folder / f"{user}.kubeconfig", self._server, self._certificate, token)
