# The chart and your models, from one Git repository.
apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata:
  name: serving
  namespace: flux-system
spec:
  url: https://git.example.com/ml/serving.git
  ref: {branch: main}
  interval: 1m
---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata:
  name: warmroute
  namespace: flux-system
spec:
  releaseName: warmroute
  targetNamespace: warmroute
  install: {createNamespace: true}
  interval: 10m
  chart:
    spec:
      chart: ./charts/warmroute
      sourceRef: {kind: GitRepository, name: serving}
  values:
    image: {registry: registry.example.com/ml}
---
apiVersion: v1
kind: Namespace
metadata:
  name: models
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: models
  namespace: flux-system
spec:
  sourceRef: {kind: GitRepository, name: serving}
  path: ./models
  targetNamespace: models
  prune: true
  interval: 10m
  # The first attempt fails until the chart has brought the CRDs.
  retryInterval: 1m
  # It is ready once the change is serving, which includes loading the model.
  wait: true
  timeout: 45m
