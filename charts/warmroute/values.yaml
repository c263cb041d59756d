image:
  # The images are REGISTRY/warmroute-operator:TAG, and the same for frontend and worker.
  # scripts/build_images.py builds them under these names.
  registry: localhost
  # Empty means the chart's appVersion.
  tag: ""

# For the chart's own pods. The pods of an LLMDeployment take theirs from podTemplate.
imagePullSecrets: []

# The namespaces whose LLMDeployments the operator serves, with a Role in each. Empty means all, with a ClusterRole.
watchNamespaces: []

crd:
  # Set to false where someone else applies crds/.
  install: true

operator:
  # One acts, and the others stand by.
  replicas: 2
  logLevel: info
  resources:
    requests: {cpu: 50m, memory: 128Mi}

etcd:
  # An etcd of your own, such as [https://etcd.infra.svc:2379]. With none, the chart runs one.
  endpoints: []
  # For your own etcd: a Secret with any of ca.crt, tls.crt, tls.key, username and password.
  # It has to exist in every namespace that has an LLMDeployment.
  secretName: ""
  # 1 needs no storage. 3 need a volume each.
  replicas: 1
  # For 3 members. Empty means the cluster's default.
  storageClassName: ""
  image: registry.k8s.io/etcd:3.6.5-0
  resources:
    requests: {cpu: 50m, memory: 64Mi}

networkPolicies:
  # Only its frontends reach a worker, and only warmroute's pods reach the chart's etcd.
  enabled: true

podMonitor:
  # Needs the Prometheus operator.
  enabled: false
  # The labels that your Prometheus selects monitors by.
  labels: {}

prometheusRule:
  # Alerts on what podMonitor scrapes. Needs the Prometheus operator.
  enabled: false
  # The labels that your Prometheus selects rules by.
  labels: {}

dashboard:
  # A ConfigMap for Grafana's dashboard sidecar.
  enabled: false
  # The labels that the sidecar looks for.
  labels: {grafana_dashboard: "1"}
  # Empty means the release's. Set it to Grafana's if the sidecar looks only there.
  namespace: ""
