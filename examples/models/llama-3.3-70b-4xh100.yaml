# Meta's Llama 3.3 70B on four H100s (80 GB each). The model is gated, so accept its terms on the hub, and then:
#   kubectl create secret generic hub --from-literal=token=hf_...
apiVersion: warmroute.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: llama
spec:
  model: meta-llama/Llama-3.3-70B-Instruct
  hubTokenSecret: {name: hub}
  engineArgs:
    - --max-model-len=131072
  worker:
    gpus: 4  # which sets tensor parallelism
    resources:
      requests: {cpu: 8, memory: 64Gi, ephemeral-storage: 160Gi}
    podTemplate:
      spec:
        nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
