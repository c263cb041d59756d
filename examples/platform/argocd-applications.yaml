# The chart and your models, from one Git repository. Add the health check in argocd-cm.yaml first.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: warmroute
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/ml/serving.git
    targetRevision: main
    path: charts/warmroute
    helm:
      valuesObject:
        image: {registry: registry.example.com/ml}
  destination: {server: https://kubernetes.default.svc, namespace: warmroute}
  syncPolicy:
    # Nothing is pruned here, since deleting a CRD would delete every model.
    automated: {selfHeal: true}
    syncOptions: [CreateNamespace=true]
---
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: models
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/ml/serving.git
    targetRevision: main
    path: models
  destination: {server: https://kubernetes.default.svc, namespace: models}
  syncPolicy:
    automated: {selfHeal: true, prune: true}
    syncOptions: [CreateNamespace=true]
    # The first sync fails until the chart has brought the CRDs.
    retry: {limit: 10}
