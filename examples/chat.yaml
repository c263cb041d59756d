# Two vLLM workers, one GPU each.
apiVersion: warmroute.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: chat
spec:
  model: Qwen/Qwen3-8B
  replicas: 2
  engineArgs: [--max-model-len=16384]
