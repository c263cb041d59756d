# Simulated workers: no GPU, no weights and no download. The answers are nonsense; the caching and routing are real.
apiVersion: warmroute.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: sim
spec:
  model: sim
  engine: sim
  replicas: 2
  worker:
    gpus: 0
