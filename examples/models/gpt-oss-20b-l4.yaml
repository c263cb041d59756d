# OpenAI's gpt-oss-20b on one L4 (24 GB). Its experts come in 4 bits.
apiVersion: warmroute.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: gpt-oss
spec:
  model: openai/gpt-oss-20b
  engineArgs:
    - --max-model-len=65536  # half of the model's context, so that the cache holds several long requests
  worker:
    gpus: 1
    resources:
      requests: {cpu: 2, memory: 12Gi, ephemeral-storage: 30Gi}
    podTemplate:
      spec:
        nodeSelector: {nvidia.com/gpu.product: NVIDIA-L4}
