# DeepSeek-V3.2 on eight H200s (141 GB each). Its weights are about 700 GB of FP8, which is too much to download at
# each start, so it expects a PersistentVolumeClaim named models with room for them.
apiVersion: warmroute.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: deepseek
spec:
  model: deepseek-ai/DeepSeek-V3.2
  cacheVolume: {claimName: models}
  engineArgs:
    - --max-model-len=163840
    - --disable-flashinfer-autotune  # as in vLLM's recipe for this model
    - --tokenizer-mode=deepseek_v32
    - --tool-call-parser=deepseek_v32
    - --reasoning-parser=deepseek_v3
  worker:
    gpus: 8  # which sets tensor parallelism
    resources:
      requests: {cpu: 16, memory: 256Gi}
    podTemplate:
      spec:
        nodeSelector: {nvidia.com/gpu.product: NVIDIA-H200}
