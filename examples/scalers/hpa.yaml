# Scales the LLMDeployment "chat", which must have neither autoscaling nor replicas in its file.
# Needs an adapter, such as prometheus-adapter, that serves this metric of the worker pods.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: chat
spec:
  scaleTargetRef: {apiVersion: warmroute.dev/v1alpha1, kind: LLMDeployment, name: chat}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: warmroute_requests_in_flight}
        target: {type: AverageValue, averageValue: "64"}
