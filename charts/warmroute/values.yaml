image:
  # The images are REGISTRY/warmroute-operator:TAG, and the same for frontend and worker.
  # scripts/build_images.py builds them under these names.
  registry: localhost
  # Empty means the chart's appVersion.
  tag: ""

# For the operator's and etcd's pods. The pods of an LLMDeployment take theirs from podTemplate.
imagePullSecrets: []

crd:
  # Set to false where someone else applies crds/.
  install: true

operator:
  logLevel: info
  resources:
    requests: {cpu: 50m, memory: 128Mi}

etcd:
  # An etcd of your own, such as [http://etcd.infra.svc:2379]. With none, the chart runs one.
  endpoints: []
  image: registry.k8s.io/etcd:3.6.5-0
  resources:
    requests: {cpu: 50m, memory: 64Mi}
