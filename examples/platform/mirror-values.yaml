# The chart's values for a cluster that reaches only your own registry and your own mirror of the model hub.
global:
  imageRegistry: registry.example.com/ml  # for all four images
imagePullSecrets: [{name: registry}]      # for the operator and etcd
defaults:                                 # for the pods of every model and gateway
  imagePullSecrets: [{name: registry}]
  env:
    - {name: HF_ENDPOINT, value: "https://hub.example.com"}
  caBundle: {name: trusted-ca}
