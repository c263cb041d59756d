# Qwen3.6-27B on one H100 (80 GB), for text only.
apiVersion: warmroute.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: qwen
spec:
  model: Qwen/Qwen3.6-27B
  engineArgs:
    - --max-model-len=131072
    - --max-num-seqs=64      # each sequence needs room for a recurrent state, and vLLM's 1,024 do not fit
    - --language-model-only  # leaves the memory of the image encoder to the cache
    - --tool-call-parser=qwen3_coder
    - --reasoning-parser=qwen3
  worker:
    gpus: 1
    resources:
      requests: {cpu: 4, memory: 32Gi, ephemeral-storage: 70Gi}
    podTemplate:
      spec:
        nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
