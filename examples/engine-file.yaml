# kubectl create configmap shouting --from-file=examples/shouting_engine.py
apiVersion: warmroute.dev/v1alpha1
kind: LLMDeployment
metadata:
  name: shouting
spec:
  model: shouting
  engine: pystr:shouting_engine.py
  engineConfigMap: {name: shouting}
  worker: {gpus: 0}
