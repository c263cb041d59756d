# Google's Gemma 4 26B-A4B on one A100 (80 GB). It reads images too.
apiVersion: warmroute.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: gemma
spec:
  model: google/gemma-4-26B-A4B-it
  engineArgs:
    - --max-model-len=131072
    - --tool-call-parser=gemma4
    - --reasoning-parser=gemma4
  worker:
    gpus: 1
    resources:
      requests: {cpu: 4, memory: 32Gi, ephemeral-storage: 70Gi}
    podTemplate:
      spec:
        nodeSelector: {nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB}
