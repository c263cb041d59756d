# Publishes the LLMGateway llm through an Ingress. Give the gateway a team first, or it asks for no key.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: llm
  annotations:  # those of ingress-nginx; other controllers have their own
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-body-size: 16m
spec:
  ingressClassName: nginx
  tls:
    - {hosts: [llm.example.com], secretName: llm-tls}
  rules:
    - host: llm.example.com
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: llm, port: {name: http}}
