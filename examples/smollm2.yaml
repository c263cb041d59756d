# A model small enough for any CPU, on two workers.
apiVersion: warmroute.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: smollm2
spec:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  engine: transformers
  replicas: 2
  worker:
    gpus: 0
