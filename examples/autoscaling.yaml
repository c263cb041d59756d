# No worker while the model is idle, and up to eight as its queue grows.
apiVersion: warmroute.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: chat
spec:
  model: Qwen/Qwen3-8B
  engineArgs: [--max-model-len=16384]  # so that it fits a GPU of 24 GB
  autoscaling:
    minReplicas: 0
    maxReplicas: 8
