"""Gateway processes by hand, with the files that the operator would give them."""

from msgspec.structs import replace

from e2e.harness.host import free_port
from warmroute.local.fleet import replace_file, write_secrets
from warmroute.spec.gateway_config import Backend, gateway_config
from warmroute.spec.validation import parse_gateway_spec, parse_spec


class GatewayFiles:
    """Each team's key is its name with `-key`."""

    def __init__(self, folder, replicas=1):
        self._folder = folder
        self.ports, self.admin_ports = ([free_port() for _ in range(replicas)] for _ in range(2))
        self.urls, self.admin_urls = (
            [f"http://127.0.0.1:{port}" for port in each] for each in (self.ports, self.admin_ports)
        )
        replace_file(folder / "key", b"the gateway's key")
        # Frontends need it too.
        self.key_flag = f"--gateway-key-file={folder / 'key'}"

    def configure(self, model, frontends, *, catalog=None, **fields):
        """`frontends` has the URL of each deployment, all of which serve `model`. A `catalog` replaces the models."""
        spec, served = parse_gateway_spec(fields), parse_spec({"model": model})
        backends = [
            Backend(name, served, ("127.0.0.1", int(url.rpartition(":")[2]))) for name, url in frontends.items()
        ]
        write_secrets(
            {each.name: {"token": f"{each.name}-key".encode()} for each in spec.teams}, self._folder / "secrets"
        )
        config = gateway_config("llm", spec, backends, str(self._folder / "secrets"))
        peers = [("127.0.0.1", port) for port in self.admin_ports]
        config = replace(config, models=catalog or config.models, replicas=len(peers), peers=peers)
        replace_file(self._folder / "config.json", config.encode())

    def arguments(self, number=0):
        ports = f"--http-port={self.ports[number]}", f"--admin-port={self.admin_ports[number]}"
        return "gateway", f"--config={self._folder / 'config.json'}", self.key_flag, *ports
